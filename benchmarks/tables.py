"""Real tables with known classes, from R packages, on which the search was tuned."""

import emcli
from tests.support import load_r_dataset

# package, table, the column of classes
TUNING = [
    ("MASS", "biopsy", "class"), ("MASS", "cats", "Sex"), ("MASS", "crabs", "sp"),
    ("MASS", "fgl", "type"), ("Stat2Data", "Hawks", "Species"), ("datasets", "iris", "Species"),
    ("palmerpenguins", "penguins", "species"), ("DAAG", "possum", "Pop"),
    ("carData", "Prestige", "type"), ("modeldata", "scat", "Species"), ("DAAG", "ais", "sex"),
    ("heplots", "Diabetes", "group"), ("dslabs", "olive", "region"),
    ("MASS", "Cars93", "Man.trans.avail"), ("carData", "Davis", "sex"),
    ("HistData", "Guerry", "Region"), ("ISLR", "College", "Private"),
    ("Stat2Data", "BlueJays", "KnownSex"),
    ("carData", "Ericksen", "city"), ("carData", "UN", "group"), ("carData", "Salaries", "rank"),
    ("DAAG", "leaftemp.all", "CO2level"), ("dslabs", "brexit_polls", "poll_type"),
    ("Ecdat", "Crime", "smsa"), ("ggplot2", "mpg", "drv"), ("heplots", "FootHead", "group"),
    ("heplots", "Oslo", "litho"), ("heplots", "Rohwer", "SES"), ("ISLR", "Carseats", "US"),
    ("ISLR", "Credit", "Student"), ("lattice", "USRegionalMortality", "Status"),
    ("MASS", "cabbages", "Cult"), ("MASS", "survey", "Sex"), ("ISLR", "Weekly", "Direction"),
    ("modeldata", "two_class_dat", "Class"), ("nlme", "MathAchSchool", "Sector"),
    ("Stat2Data", "Backpack", "Sex"), ("mosaicData", "Galton", "sex"),
    ("DAAG", "sorption", "Cultivar"),
    ("heplots", "MockJury", "Attr"), ("COUNT", "fishing", "period"), ("gt", "rx_adsl", "TRTA"),
    ("HistData", "GaltonFamilies", "gender"), ("ISLR", "OJ", "Purchase"),
    ("HistData", "DrinksWages", "class"), ("AER", "GrowthDJ", "oil"),
    ("AER", "Parade2005", "gender"), ("Stat2Data", "Pollster08", "Pop"),
    ("openintro", "heart_transplant", "survived"), ("AER", "TeachingRatings", "minority"),
    ("openintro", "friday", "type"), ("rpart", "car.test.frame", "Country"),
    ("Stat2Data", "NCbirths", "HispMom"), ("carData", "UN98", "region"),
    ("heplots", "TIPI", "education"), ("openintro", "climber_drugs", "hut"),
    ("mstate", "aidssi2", "ccr5"),
    ("openintro", "mariokart", "cond"), ("mosaicData", "RailTrail", "dayType"),
    ("openintro", "starbucks", "type"),
]  # fmt: skip


def load_measurements(package, name, label):
    """Return the complete rows of the columns that `gmm` would select, and a `label` column."""
    table = load_r_dataset(package, name)
    table = table.loc[:, table.isna().mean() < 0.2]
    columns = emcli.fit(table.drop(columns=label), k=1, covariance="diag", keep_rows=True).columns
    return table[[*columns, label]].dropna().rename(columns={label: "label"})
