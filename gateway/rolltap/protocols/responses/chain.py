"""Response IDs, and the history that `previous_response_id` stands for."""

from rolltap.chat import Message
from rolltap.errors import ResponseNotFound
from rolltap.protocols.base import Context
from rolltap.protocols.parameters import results_in_order


def response_id(reply_id: str, *, instructed: bool) -> str:
    # `instructions` are not carried on, and the record does not tell them from a system message in `input`.
    return f"resp_{reply_id}{instructed:d}"


def reply_id_of(response_id: str) -> str:
    return response_id.removeprefix("resp_")[:-1]


def after(previous_id: str, messages: list[Message], context: Context) -> list[Message]:
    """These messages after the conversation that ended with a response, less that one's instructions."""
    reply_id, flag = reply_id_of(previous_id), previous_id[-1]
    history = context.recall(reply_id) if reply_id and flag in "01" else None
    if history is None:
        raise ResponseNotFound(previous_id)
    *earlier, reply = history
    return earlier[int(flag) :] + results_in_order([reply, *messages], "input")
