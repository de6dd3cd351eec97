"""AgentCore's errors, in the shape from which botocore raises them."""

from starlette.responses import JSONResponse, Response

from rolltap.errors import RolltapError

_STATUSES = {
    "ValidationException": 400,
    "ServiceQuotaExceededException": 402,
    "ResourceNotFoundException": 404,
    "RuntimeClientError": 424,
    "ThrottlingException": 429,
    "InternalServerException": 500,
}


class Fault(RolltapError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.status = _STATUSES[code]

    def response(self) -> Response:
        return JSONResponse({"message": str(self)}, self.status, {"x-amzn-ErrorType": self.code})


class ComputeFailed(Fault):
    """A session's machine did not start, or has gone."""

    def __init__(self, message: str) -> None:
        super().__init__("RuntimeClientError", message)
