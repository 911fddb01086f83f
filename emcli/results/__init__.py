"""A fit as users have it: the JSON record, how it is made, and how a saved one is used."""
