"""An agent loop that gives each of verl's steps another case to deal with."""

import itertools
import json

from rolltap_trainers.verl.agent_loop import RolltapAgentLoop

SPLIT_STEP, OUTAGE_STEP, UNIFORM_STEP, BROKEN_STEP = 2, 3, 4, 5
_unlucky = {}


class Scenes(RolltapAgentLoop):
    async def run(self, sampling_params, **row):
        step, task = int(row["global_steps"]), json.loads(row["payload"])
        if step == OUTAGE_STEP and _unlucky.setdefault("uid", row["uid"]) == row["uid"]:
            task = {"name": "unlucky", "plan": ["excluded"]}
        elif step == UNIFORM_STEP:
            task = {"name": "uniform", "plan": [[1, 1]]}
        elif step == BROKEN_STEP:
            sampling_params = sampling_params | {"ignore_eos": True}
        outputs = await super().run(sampling_params, **row | {"payload": json.dumps(task)})
        return [part for one in outputs for part in by_turn(one)] if step == SPLIT_STEP else outputs


def by_turn(output):
    """A row for each trained turn, as if the agent had forked at every one."""
    parts, end = [], 0
    for trained, run in itertools.groupby(output.response_mask):
        start, end = end, end + len(list(run))
        if trained:
            fields = {
                "prompt_ids": output.prompt_ids + output.response_ids[:start],
                "response_ids": output.response_ids[start:end],
                "response_mask": output.response_mask[start:end],
                "response_logprobs": output.response_logprobs[start:end],
            }
            parts.append(output.model_copy(update=fields, deep=True))
    return parts or [output]
