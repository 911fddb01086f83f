"""Checked by mypy in `make lint`, and never run. An ignore comment that is not needed fails."""

import emcli

fit = emcli.fit("data.csv", k=range(1, 4), dist={"x": "gamma"}, truncated=(1, None), event={"a": 2})
emcli.fit("data.csv", init=fit, init_means=[[2, 55], [4, 80]], masses=[], no_noise=True)

emcli.fit("data.csv", covarience="diag")  # type: ignore[call-arg]
emcli.fit("data.csv", se="yes")  # type: ignore[arg-type]
emcli.fit_groups("data.csv", by="group", row_weight="n")  # type: ignore[call-arg]
emcli.load_groups("fits.json").predict("data.csv", k=2)  # type: ignore[call-arg]
fit.predict("data.csv", inpute=True)  # type: ignore[call-arg]
fit.simulate(10, label=True)  # type: ignore[call-arg]
