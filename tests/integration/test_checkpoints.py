"""Checkpoint validation and resumption. Local and distributed fits write the same file."""

import numpy as np
import pytest

import dtrees
from dtrees.boosting.checkpoint import BoostingCheckpoint
from tests.integration import fits
from tests.integration.fits import EVAL_ROWS, ROWS, call_after_round, serialize_model

pytestmark = pytest.mark.usefixtures("single_thread")


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "checkpoint"


def interrupt_fit(run_fit, round_number=3):
    with pytest.raises(ZeroDivisionError):
        run_fit(callbacks=call_after_round(round_number, lambda: 1 / 0))


def interrupt_reference_fit(checkpoint, **parameters):
    interrupt_fit(
        lambda **overrides: fits.fit_model(
            ROWS, None, checkpoint=checkpoint, **parameters, **overrides
        )
    )


def replace_one_value(rows, column, value):
    modified_rows = rows.copy()
    assert modified_rows.loc[17, column] != value
    modified_rows.loc[17, column] = value
    return modified_rows


@pytest.mark.parametrize(
    ("change", "mismatch"),
    [
        ({"max_depth": 5}, "parameters"),
        ({"random_state": 1}, "parameters"),
        ({"X": ROWS[:-1]}, "data"),
        ({"X": ROWS[::-1]}, "data"),
        ({"X": replace_one_value(ROWS, "size", 2.0)}, "data"),
        ({"X": replace_one_value(ROWS, "town", "town 3")}, "data"),
        ({"X": ROWS.assign(label=np.roll(ROWS["label"], 1))}, "data"),
        ({"eval_rows": EVAL_ROWS[1:]}, "data"),
    ],
)
def test_checkpoint_of_a_different_fit_is_rejected_and_unchanged(checkpoint, change, mismatch):
    interrupt_reference_fit(checkpoint)
    original_bytes = checkpoint.read_bytes()
    with pytest.raises(ValueError, match=f"checkpoint.*different {mismatch}"):
        fits.fit_model(**{"X": ROWS} | change, client=None, checkpoint=checkpoint)
    assert checkpoint.read_bytes() == original_bytes


def test_checkpoint_distinguishes_weights_from_base_margins_and_scaled_weights(checkpoint):
    X, y, values = ROWS[["size"]], np.arange(len(ROWS)), np.linspace(1, 2, len(ROWS))
    model = dtrees.GradientBoostingRegressor(n_estimators=2, reg_lambda=1)
    model.fit(X, y, sample_weight=values, checkpoint=checkpoint)
    for arguments in ({"base_margin": values}, {"sample_weight": 2 * values}):
        with pytest.raises(ValueError, match="different data"):
            model.fit(X, y, checkpoint=checkpoint, **arguments)


def test_checkpoint_distinguishes_loss_functions_with_the_same_name(checkpoint):
    def make_scaled_loss(factor):
        return lambda y, margins: (factor * (margins - y), np.ones_like(margins))

    interrupt_reference_fit(checkpoint, loss=make_scaled_loss(1))
    with pytest.raises(ValueError, match="a different loss function"):
        fits.fit_model(ROWS, None, checkpoint=checkpoint, loss=make_scaled_loss(2))
    model_bytes = fits.fit_model(ROWS, None, checkpoint=checkpoint, loss=make_scaled_loss(1))
    assert model_bytes == fits.fit_model(ROWS, None, loss=make_scaled_loss(1))


def test_corrupt_checkpoint_is_rejected_or_has_the_same_contents(checkpoint):
    def read_checkpoint(file_bytes):
        checkpoint.write_bytes(file_bytes)
        try:
            return repr(BoostingCheckpoint(checkpoint, None)._stages)
        except ValueError as error:
            return "rejected" if "is corrupt" in str(error) else error

    interrupt_reference_fit(checkpoint, max_depth=1)
    original_bytes = checkpoint.read_bytes()
    expected_contents = read_checkpoint(original_bytes)
    assert {read_checkpoint(original_bytes[:end]) for end in range(0, len(original_bytes), 50)} == {
        "rejected"
    }
    corrupted_files = (
        original_bytes[:offset]
        + bytes([original_bytes[offset] ^ 255])
        + original_bytes[offset + 1 :]
        for offset in range(len(original_bytes))
    )
    assert set(map(read_checkpoint, corrupted_files)) == {"rejected", expected_contents}


def test_file_that_is_not_a_checkpoint_is_not_overwritten(checkpoint):
    checkpoint.write_bytes(fits.get_expected_model())
    with pytest.raises(ValueError, match="is not a checkpoint"):
        fits.fit_model(ROWS, None, checkpoint=checkpoint)
    assert checkpoint.read_bytes() == fits.get_expected_model()


def test_resuming_a_finished_fit_runs_no_rounds(checkpoint, files):
    reports = []
    assert fits.fit_model(ROWS, None, checkpoint=checkpoint) == fits.get_expected_model()
    model_bytes = fits.fit_model(files, None, checkpoint=checkpoint, callbacks=[reports.append])
    assert model_bytes == fits.get_expected_model()
    assert not reports


def test_fit_with_automatic_round_count_resumes_from_a_checkpoint(checkpoint):
    def fit_with_checkpoint(checkpoint=checkpoint, **parameters):
        model = dtrees.GradientBoostingClassifier(learning_rate=0.5, **parameters)
        return serialize_model(model.fit(ROWS, "label", checkpoint=checkpoint))

    interrupt_fit(fit_with_checkpoint)
    assert fit_with_checkpoint() == fit_with_checkpoint() == fit_with_checkpoint(None)


def test_warm_start_resumes_from_a_checkpoint(checkpoint):
    def fit_with_checkpoint(checkpoint=checkpoint, **parameters):
        model = fits.make_classifier(n_estimators=3, warm_start=True).fit(ROWS, "label")
        model.set_params(n_estimators=8, **parameters)
        return serialize_model(model.fit(ROWS, "label", checkpoint=checkpoint))

    interrupt_fit(fit_with_checkpoint, 5)
    assert fit_with_checkpoint() == fit_with_checkpoint(None)
