"""verl does not tell its agent loop when it validates."""

from types import SimpleNamespace

import pytest

from rolltap.errors import SetupError
from rolltap_trainers.verl.checks import is_training

TRAINING = {"temperature": 1.0, "top_p": 1, "top_k": -1}


def config_with(validation, val_before_train=True, test_freq=-1):
    rollout = SimpleNamespace(**TRAINING, val_kwargs=SimpleNamespace(**validation))
    trainer = SimpleNamespace(val_before_train=val_before_train, test_freq=test_freq)
    return SimpleNamespace(trainer=trainer, actor_rollout_ref=SimpleNamespace(rollout=rollout))


@pytest.mark.parametrize("change", [{"temperature": 0}, {"top_p": 0.7}, {"top_k": 20}])
def test_any_difference_in_sampling_tells_validation(change):
    config = config_with(TRAINING | change)
    assert is_training(config, None, TRAINING)
    assert not is_training(config, None, TRAINING | change)


def test_with_the_same_sampling_only_a_split_tells():
    for config in (config_with(TRAINING), config_with(TRAINING, False, 5)):
        assert is_training(config, "train", TRAINING)
        assert not is_training(config, "test", TRAINING)
        with pytest.raises(SetupError, match=r"extra_info\.split"):
            is_training(config, None, TRAINING)
    assert is_training(config_with(TRAINING, val_before_train=False), None, TRAINING)
