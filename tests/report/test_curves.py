import numpy as np
import pytest
from lightning.pytorch.loggers import CSVLogger

from rlbuffers.report.curves import Curve, aggregate, binned
from rlbuffers.report.estimates import estimate
from rlbuffers.report.figure import curves_figure
from rlbuffers.report.groups import group_runs
from rlbuffers.report.runs import read_run
from rlbuffers.report.scalars import NoCurve, read_scalars
from rlbuffers.report.summary import summarize
from tests.report.conftest import RETURN, SPEED, write_events, write_run

# A process saves at step 40, and is killed after step 70. The next one takes another course.
KILLED = [(RETURN, 20, 1), (SPEED, 40, 10), (RETURN, 44, 99), (SPEED, 60, 1), (RETURN, 70, 99)]
RESUMED = [(RETURN, 50, 3), (SPEED, 80, 20)]


def curve(x, y):
    return Curve(np.array(x, float), np.array(y, float))


def write_metrics(folder, points, version):
    logger = CSVLogger(folder, name="csv", version=version)
    for tag, step, value in points:
        logger.log_metrics({tag: value}, step)
    logger.save()


def summaries(*folders):
    return [summarize(group) for group in group_runs(list(map(read_run, folders)))[0]]


def test_the_iqm_drops_the_lowest_and_the_highest_quarter():
    assert estimate([1000, 1, 2, 3, 10, -50, 0, 20]).iqm == (1 + 2 + 3 + 10) / 4


def test_the_interval_holds_95_percent_of_the_resamples():
    # Of 27 resamples, one is all 0 and one all 9. Each is 3.7%: over 2.5%, but under 5%.
    assert estimate([0, 3, 9]) == (4, 0, 9)
    # The middle two of four are both 8 in 5.1% of resamples, and both 0 in 74%.
    assert estimate([0, 0, 0, 8]) == (0, 0, 8)
    # The middle three of five are all 9 in 0.7% of resamples; two or more of them are in 5.8%.
    assert estimate([0, 0, 0, 0, 9]) == (0, 0, 6)


def test_equal_scores_have_an_interval_of_no_width():
    assert estimate([500, 500, 500]) == (500, 500, 500)


def test_the_interval_is_repeatable_whatever_the_order():
    scores = np.sqrt(np.arange(30))
    assert estimate(scores) == estimate(scores[::-1])


def test_a_point_is_the_mean_of_the_twentieth_that_ends_there():
    x, y = binned(curve([1, 5, 6, 100], [2, 4, 7, 9]), 100)
    assert (x.tolist(), y.tolist()) == ([5, 10, 100], [3, 7, 9])


def test_a_group_has_a_curve_only_where_all_its_runs_have():
    band = aggregate([curve([0, 2, 4], [0, 2, 4]), curve([1, 9], [10, 90])])
    assert (band.x.tolist(), band.y.iqm.tolist()) == ([1, 2, 4], [5.5, 11, 22])
    assert aggregate([curve([1, 2], [0, 0]), curve([3, 4], [0, 0])]) is None


@pytest.mark.parametrize("logger", ["tensorboard", "csv"])
def test_a_resume_voids_what_was_charted_after_its_checkpoint(tmp_path, logger):
    if logger == "csv":
        write_metrics(tmp_path, KILLED, version=9)
        # A callback may log by another count than environment steps.
        write_metrics(tmp_path, [("lr", 1, 0.1), *RESUMED], version=10)
    else:
        write_events(tmp_path, KILLED)
        write_events(tmp_path, RESUMED, process=1, first_step=41)
    returns, seconds = read_scalars(tmp_path, 80)
    assert (returns.x.tolist(), returns.y.tolist()) == ([20, 50], [1, 3])
    assert (seconds.x.tolist(), seconds.y.tolist()) == ([0, 40, 80], [0, 4, 6])


def test_cut_off_events_give_no_curve_unless_a_csv_file_has_it(tmp_path):
    points = [(RETURN, 20, 1), (SPEED, 40, 10), (SPEED, 80, 20)]
    path = write_events(tmp_path, points)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(NoCurve, match="event files end at step 40, but the run ended at 80"):
        read_scalars(tmp_path, 80)
    write_metrics(tmp_path, points, version=0)
    assert read_scalars(tmp_path, 80).seconds.y[-1] == 6


def test_a_gap_in_the_charts_is_named(tmp_path):
    run = write_run(tmp_path / "run", settings={"log_every": 20})
    write_events(run, [(RETURN, 20, 1), (SPEED, 20, 1), (SPEED, 60, 1), (SPEED, 80, 1)])
    assert "gaps in its charts between steps 20 and 60" in summaries(run)[0].notes[-1]


def test_the_figure_has_the_returns_by_steps_and_by_seconds(tmp_path):
    runs = [write_run(tmp_path / str(seed), seed) for seed in range(2)]
    # The first run has returns 0 and 8 after 4 and 8 seconds; the second 2 and 6, after 2 and 10.
    write_events(runs[0], [(RETURN, 40, 0), (SPEED, 40, 10), (RETURN, 80, 8), (SPEED, 80, 10)])
    write_events(runs[1], [(RETURN, 40, 2), (SPEED, 40, 20), (RETURN, 80, 6), (SPEED, 80, 5)])
    by_steps, by_seconds = curves_figure(summaries(*runs)).axes
    assert by_steps.lines[0].get_xydata().tolist() == [[40, 1], [80, 7]]
    assert by_seconds.lines[0].get_xydata().tolist() == [[4, 1.5], [8, 6.5]]
    shade = by_steps.collections[0].get_paths()[0].vertices
    assert set(map(tuple, shade)) == {(40, 0), (40, 2), (80, 6), (80, 8)}


def test_environments_get_rows_of_their_own_and_their_names_are_not_tex(tmp_path):
    names = [r"$\unknown$", "_hidden"]
    runs = [write_run(tmp_path / str(i), settings={"env.id": name}) for i, name in enumerate(names)]
    figure = curves_figure(summaries(*runs))
    figure.savefig(tmp_path / "curves.png")
    labels = [row.legends[0].get_texts()[0].get_text() for row in figure.subfigs]
    assert labels == [f"env.id={name} (no curve)" for name in names]
