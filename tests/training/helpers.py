"""Functions that the training tests share."""

import json
import multiprocessing
import os
from pathlib import Path
from types import SimpleNamespace

from safetensors.torch import load_file
from torch.testing import assert_close

from reidzoo import build_dataset, list_models
from reidzoo.config.overrides import nest_keys
from reidzoo.jobs.preparation import build_job_config
from reidzoo.training.state import TrainingState
from reidzoo.zoo.build import build_configured_model

WIDER_OSNETS = ["osnet_x1_0", "osnet_x0_75", "osnet_x0_5"]  # osnet_x0_25 runs the same code
DISTINCT_MODELS = sorted(set(list_models()) - set(WIDER_OSNETS))


def read_weights(directory="run", file_name="model.safetensors"):
    return load_file(Path(directory, file_name))


def read_state(directory="run"):
    return TrainingState.read(Path(directory, "state.safetensors"))


def read_json(path):
    return json.loads(Path(path).read_text())


def read_log(directory="run"):
    return [json.loads(line) for line in Path(directory, "log.jsonl").read_text().splitlines()]


def read_logged_values(directory, key):
    return [entry[key] for entry in read_log(directory) if key in entry]


def assert_equal_weights(actual_directory, expected_directory, file_name="model.safetensors"):
    assert_close(read_weights(actual_directory, file_name), read_weights(expected_directory, file_name), atol=0, rtol=0)


def build_job_parts(settings):
    """Return the config, the dataset and the model that `train(settings)` would build."""
    config, _ = build_job_config(nest_keys(settings))
    dataset = build_dataset(**config.dataset)
    return config, dataset, build_configured_model(config, None, dataset.info)


def call_after_steps(actions):
    """Return a callback that calls `actions[step](state)` when that many steps are complete."""
    return SimpleNamespace(on_train_batch_end=lambda state: state.step in actions and actions[state.step](state))


def send_signal(number):
    """Return an action that sends a signal to this process."""
    return lambda state: os.kill(os.getpid(), number)


def crash(state):
    """End the run without a checkpoint, as a second Ctrl-C does."""
    raise KeyboardInterrupt


def start_process(source, variables, start_method="forkserver"):
    """Execute `source` in a new process, which could not import a function from a test module."""
    preloaded_modules = ["reidzoo.jobs.training", "timm", "torch._dynamo", "torch.utils.tensorboard", "sklearn.svm"]
    multiprocessing.set_forkserver_preload(preloaded_modules)
    process = multiprocessing.get_context(start_method).Process(target=exec, args=(source, variables))
    process.start()
    return process
