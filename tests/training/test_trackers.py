import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import curverl
from tests.helpers import metrics

pytestmark = pytest.mark.usefixtures("no_report")


def test_tensorboard_and_wandb_get_the_metrics(recipe, caplog):
    run = curverl.train(recipe, tracker="tensorboard,wandb")
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("reward")
    assert [(event.step, event.value) for event in events] == [(row["step"], row["reward"]) for row in metrics(run)]
    (record,) = run.glob("wandb/offline-run-*/*.wandb")
    assert record.read_bytes().count(b"step_seconds") >= 4
    assert "The tracker" not in caplog.text


def test_a_tracker_that_fails_does_not_stop_the_run(recipe, tmp_path, caplog):
    (curverl.train(recipe, steps=1) / "tensorboard").write_text("in the way")
    assert len(metrics(curverl.train(recipe, tracker="tensorboard"))) == 4
    assert "The tracker tensorboard failed" in caplog.text
