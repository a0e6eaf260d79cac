"""`torch-spahm demo`"""

from pathlib import Path

from torch_spahm.cli._noaa import run_and_report
from torch_spahm.cli._options import Engine, Methods, Out, Repeats, Seed
from torch_spahm.cli._terminal import say


def demo(
    methods: Methods = None,
    engine: Engine = "embedded",
    seed: Seed = 0,
    repeats: Repeats = 1,
    out: Out = Path("results/demo"),
) -> None:
    """Fifty states fuse their GPs of simulated weather. Quick, and needs no data or network."""
    from torch_spahm.datasets import simulate_weather
    from torch_spahm.experiments.noaa import demo_settings

    settings = demo_settings(methods, engine)
    say("This weather is simulated. For NOAA's measurements, see: torch-spahm noaa --help")
    weather = simulate_weather(stations=4, days=150, seed=seed)
    run_and_report(weather, "simulated weather", settings, seed=seed, repeats=repeats, out=out)
