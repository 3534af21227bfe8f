"""The loggers that write on this machine: the console, `log.jsonl` and TensorBoard."""

import json
import logging
from typing import TYPE_CHECKING

from tqdm import tqdm

from reidzoo.runtime.files import read_text, write_text
from reidzoo.runtime.run_files import LOG
from reidzoo.training.callbacks.base import Callback
from reidzoo.training.callbacks.state import CallbackState

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

log = logging.getLogger(__name__)


class ConsoleLogger(Callback):
    """Shows a progress bar, and logs one line per epoch with the mean loss, the throughput and the time left."""

    def on_train_start(self, state: CallbackState) -> None:
        self._bar = tqdm(desc="training", initial=state.step, unit="step", leave=False, disable=None, smoothing=0.05)
        self._start_step = self._logged_step = state.step
        self._loss_sum = 0.0

    def on_train_batch_end(self, state: CallbackState) -> None:
        self._bar.total = self._start_step + state.remaining_step_count
        self._bar.update()

    def on_log(self, state: CallbackState) -> None:
        if (loss := state.scalars.get("loss")) is not None:
            self._bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            self._loss_sum += loss * (state.step - self._logged_step)
            self._logged_step = state.step

    def on_train_epoch_end(self, state: CallbackState) -> None:
        if not (step_count := self._logged_step - self._start_step):
            return
        step_seconds = state.config.train.batch_size / state.images_per_second
        time_left = tqdm.format_interval(step_seconds * (state.remaining_step_count - step_count))
        title, loss = f"{state.stage} {state.epoch + 1}/{state.epoch_count}", self._loss_sum / step_count
        log.info("%s  loss %.3f  %.0f images/s  %s left", title, loss, state.images_per_second, time_left)
        self._start_step, self._loss_sum = self._logged_step, 0.0

    on_evaluation_start = on_train_epoch_end  # so that an epoch's line precedes its validation result

    def on_train_end(self, state: CallbackState) -> None:
        self._bar.close()

    on_exception = on_train_end


class JsonLogger(Callback):
    """Appends one line to `log.jsonl` for each `on_log`, with the step, the stage and the epoch counted from 1."""

    def on_train_start(self, state: CallbackState) -> None:
        """Drop the entries after `state.step`, which a resumed run repeats, and a line that a crash truncated."""
        path = state.output_directory / LOG
        lines = read_text(path).splitlines(keepends=True) if path.exists() else []
        complete_lines = (line for line in lines if line.endswith("\n"))
        write_text(path, "".join(line for line in complete_lines if json.loads(line)["step"] <= state.step))

    def on_log(self, state: CallbackState) -> None:
        entry = {"step": state.step, "stage": state.stage, "epoch": state.epoch + 1, **state.scalars}
        with (state.output_directory / LOG).open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")


class TensorBoardLogger(Callback):
    """Writes the scalars to the run's `tensorboard` directory."""

    _writer: "SummaryWriter | None" = None

    def on_train_start(self, state: CallbackState) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(state.output_directory / "tensorboard"), purge_step=state.step + 1)

    def on_log(self, state: CallbackState) -> None:
        assert self._writer
        for name, value in state.scalars.items():
            self._writer.add_scalar(name, value, state.step)

    def on_train_end(self, state: CallbackState) -> None:
        if self._writer:
            self._writer.close()

    on_exception = on_train_end
