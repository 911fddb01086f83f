"""What the user asks for, as typed records. Flags and Python keywords both end up here."""
