"""Starts slime, after checking what would otherwise fail once the GPUs are taken.

Usage: python -m rolltap_trainers.slime SLIME_DIR/train.py [slime's flags]
"""

import os
import runpy
import sys
from argparse import Namespace
from pathlib import Path

from rolltap.errors import RolltapError, SetupError
from rolltap_trainers.estimators import resolve
from rolltap_trainers.slime.config import estimator_of, read_config
from rolltap_trainers.slime.importance import TIS_HOOK

# A Ray cluster that is already running does not inherit these variables from the launch script.
_WORKER_VARIABLES = ("PYTHONPATH", "CUDA_DEVICE_MAX_CONNECTIONS")


def main() -> None:
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
        raise SetupError("Give the path of slime's train.py, then its flags. Check SLIME_DIR.")
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).absolute().parent))
    args = checked_arguments()

    import ray

    # Under `ray job submit`, the job may set the same variables.
    os.environ.setdefault("RAY_OVERRIDE_JOB_RUNTIME_ENV", "1")
    variables = {name: os.environ[name] for name in _WORKER_VARIABLES if name in os.environ}
    ray.init(runtime_env={"env_vars": variables})
    runpy.run_path(sys.argv[0])["train"](args)


def checked_arguments() -> Namespace:
    """Parse slime's flags, and refuse those that cannot work with Rolltap."""
    from slime.utils.arguments import parse_args

    args: Namespace = parse_args()
    read_config(args)
    resolve(estimator_of(args))
    if args.use_tis and args.custom_tis_function_path is None:
        args.custom_tis_function_path = TIS_HOOK
    for folder in filter(None, {args.load, args.ref_load}):
        _check_loadable(Path(folder))
    return args


def _check_loadable(folder: Path) -> None:
    from slime.backends.megatron_utils.hf_to_megatron import supports_hf_weight_loading

    is_megatron_checkpoint = (folder / "latest_checkpointed_iteration.txt").exists()
    if (
        not is_megatron_checkpoint
        and (folder / "config.json").exists()
        and not supports_hf_weight_loading(folder)
    ):
        raise SetupError(
            f"slime cannot load this type of model from a Hugging Face folder: {folder}. Convert it with "
            "slime's tools/convert_hf_to_torch_dist.py, and pass the result to train.sh as --ref-load."
        )


if __name__ == "__main__":
    try:
        main()
    except RolltapError as error:
        sys.exit(f"rolltap: {error}")
