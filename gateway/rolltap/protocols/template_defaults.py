"""This module applies `--chat-template-kwargs`, the template's variables for requests that set none."""

from msgspec import structs

from rolltap.chat import ChatRequest, Message, TemplateInputs
from rolltap.errors import InvalidRequest, SetupError
from rolltap.protocols.parameters import with_arguments
from rolltap.templates.template import Template
from rolltap.utils.json import Json


class TemplateDefaults:
    def __init__(self, template: Template, given: Json | None) -> None:
        """Take the given variables, or else the model's. Refuse any that are unread, or make it fail."""
        arguments = self._arguments = template.defaults if given is None else given
        if not arguments:
            return
        if unread := arguments.keys() - template.renderer.jinja.variables:
            raise SetupError(
                f"The model's chat template has no variable `{min(unread)}`. "
                "Correct it in --chat-template-kwargs, or leave it out."
            )
        try:
            template.renderer.render([Message("user", "?")], with_arguments(TemplateInputs(), arguments))
        except InvalidRequest as error:
            raise SetupError(f"Correct --chat-template-kwargs. {error}") from None

    def fill(self, request: ChatRequest) -> ChatRequest:
        """Add the variables that a request has not set. Admit it first, so that its effort counts as set."""
        if not self._arguments:
            return request
        inputs = with_arguments(request.inputs, self._arguments | request.inputs.arguments)
        return structs.replace(request, inputs=inputs)
