"""The last lines of a command: a summary for people, and the result as JSON for a pipe."""

import json
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any


def after_training(result: dict[str, Any], folder: Path, *, saved: bool, can_film: bool) -> None:
    place = _shortened(folder)
    train, report = _commands()
    lines = {"Return": _score(result), "Time": _time(result), "Folder": place}
    if saved and can_film:
        clip = _override("eval.video", f"{place}/clip.gif")
        lines["Watch"] = f"{train} {_override('evaluate', place)} {clip}"
    lines["Plot"] = f"{report} {shlex.quote(place)} --out {shlex.quote(f'{place}/report')}"
    if saved:
        longer = f"total_steps={2 * result['env_steps']}"
        lines["Resume"] = f"{train} {_override('resume', place)} {longer}"
    _show(lines, result)


def after_evaluating(result: dict[str, Any], clip: str | None = None) -> None:
    lines = {"Return": _score(result), "Trained": f"{result['env_steps']:,} steps"}
    if clip:
        lines["Clip"] = clip
    if returns := result.get("recorded_returns"):
        mean = _number(sum(returns) / len(returns))
        lines["Record"] = f"{result['recorded_steps']:,} steps saved, with a mean return of {mean}"
    _show(lines, result)


def _show(lines: dict[str, str], result: dict[str, Any]) -> None:
    summary = "\n".join(f"{name:<8}{text}" for name, text in lines.items())
    print(f"\n{summary}", file=sys.stderr, flush=True)
    if not sys.stdout.isatty():
        print(json.dumps(result))


def _score(result: dict[str, Any]) -> str:
    returns, mean = result["eval_returns"], _number(result["eval_return"])
    if len(returns) == 1:
        text = f"{mean} in one episode"
    else:
        deviation, low, high = map(_number, (_deviation(returns), min(returns), max(returns)))
        text = f"{mean} ± {deviation} over {len(returns):,} episodes, from {low} to {high}"
    success = result.get("eval_success")
    return text if success is None else f"{text}; {success:.0%} succeeded"


def _deviation(values: list[float]) -> float:
    """`statistics.stdev` raises for NaN and infinity, which a return may be."""
    mean = sum(values) / len(values)
    return (sum((value - mean) * (value - mean) for value in values) / (len(values) - 1)) ** 0.5


def _time(result: dict[str, Any]) -> str:
    seconds, compiling = result["seconds"], result["compile_seconds"]
    took = f"{seconds:.0f} s" if seconds < 300 else f"{seconds / 60:,.0f} min"
    text = f"{took} for {result['env_steps']:,} steps and {result['updates']:,} updates"
    return f"{text}, with {compiling:.0f} s of compiling" if compiling >= 1 else text


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _commands() -> tuple[str, str]:
    """How to train and to report, in the way that this command was given."""
    script = Path(sys.argv[0])
    if script.name == "train.py" and script.with_name("rlbuffers_train.py").exists():
        python = _program(Path(sys.executable).name)
        return f"{python} {shlex.quote(str(script))}", f"{python} -m rlbuffers.report"
    return _program("rlbuffers-train"), _program("rlbuffers-report")


def _program(name: str) -> str:
    """One of this Python environment's, which may not be active, as under `make train`."""
    path = Path(sys.executable).with_name(name)
    return name if shutil.which(name) == str(path) else shlex.quote(_shortened(path))


def _shortened(path: Path) -> str:
    is_below = Path.cwd() in path.parents
    return str(path.relative_to(Path.cwd()) if is_below else path)


def _override(key: str, path: str) -> str:
    """A path with unusual characters needs quotes for Hydra, within those for the shell."""
    is_plain = shlex.quote(path) == path and not set(path) & set(",=@:")
    return f"{key}={path}" if is_plain else shlex.quote(f"{key}='{path}'")
