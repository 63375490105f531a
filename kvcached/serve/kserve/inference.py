"""A KServe request as a completion. gRPC and HTTP both come through here."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from kvcached.serve.fleet import Fleet
from kvcached.serve.kserve import tensors
from kvcached.serve.kserve.model_config import DEFAULT, OUTPUT, PROMPT, VERSION, config_of
from kvcached.serve.refusal import Refusal

SERVER = {
    "name": "kvcached",
    "version": version("kvcached"),
    "extensions": ["model_configuration", "binary_tensor_data", "parameters", "generate"],
}
MAX_CHOICES = 1024

_SAMPLING = set(
    """
    n temperature top_p top_k min_p seed presence_penalty frequency_penalty repetition_penalty
    max_tokens min_tokens stop stop_token_ids ignore_eos include_stop_str_in_output bad_words
    skip_special_tokens spaces_between_special_tokens truncate_prompt_tokens logit_bias
    allowed_token_ids logprobs prompt_logprobs structured_outputs lora_name
    """.split()  # noqa: SIM905
)
# Triton's server takes these for itself, and never shows them to a backend.
_FOR_THE_SERVER = "triton_", "sequence_", "priority", "timeout", "binary_data_output"
_JSON = {"Content-Type": "application/json"}


class Target:
    """The model that a request names."""

    def __init__(self, fleet: Fleet, name: str, model_version: str) -> None:
        self.name, self.model = name, fleet.find(name)
        if model_version not in ("", VERSION):
            raise Refusal(404, f"{name} has only version {VERSION}, not {model_version[:20]!r}.")
        supplied = self.model.spec.triton_config
        self.signature = DEFAULT if supplied is None else supplied
        """The config but for its name, with no copy made."""

    @property
    def config(self) -> Any:
        return config_of(self.name, self.model.spec.triton_config)


class Inference:
    def __init__(
        self,
        target: Target,
        inputs: Sequence[tensors.Tensor],
        parameters: Mapping[str, Any],
        outputs: Sequence[str] = (),
        *,
        can_stream: bool,
    ) -> None:
        config = target.signature
        values = tensors.read_inputs(config, inputs)
        for name in outputs:
            if name != OUTPUT:
                raise Refusal(400, f"The output {name[:100]!r} is unexpected. There is {OUTPUT}.")
        self._model = target.model
        self._stream = values.get("stream", False)
        excluded = values.get("exclude_input_in_output", self._stream)
        if self._stream:
            _check_streaming(config, can_stream, excluded)
        self._prefix = "" if excluded else values[PROMPT]
        sampling = _sampling(values.get("sampling_parameters"), parameters)
        self._count = sampling.get("n", 1)
        self.shape = tensors.output_shape(config, self._count)
        served = sampling.pop("lora_name", None) or target.name
        self._body = sampling | {"model": served, "prompt": values[PROMPT], "stream": self._stream}

    async def responses(self) -> AsyncGenerator[tuple[list[str], bool], None]:
        """The new text of each choice, and whether it is the last. Closing this cancels it."""
        body = msgspec.json.encode(self._body)
        async with self._model.call("POST", "/v1/completions", body, _JSON) as upstream:
            if not upstream.ok:
                raise _refusal(upstream.status, await upstream.read())
            if not self._stream:
                yield self._texts(msgspec.json.decode(await upstream.read())["choices"]), True
                return
            running, rest = self._count, b""
            async for chunk in upstream.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for data in (line[6:] for line in lines if line.startswith(b"data: {")):
                    if "error" in (event := msgspec.json.decode(data)):
                        raise _refusal(500, data)
                    if choices := event["choices"]:
                        running -= sum(bool(choice.get("finish_reason")) for choice in choices)
                        yield self._texts(choices), not running
            if running:
                raise Refusal(502, f"The engine of {self._model.name} ended mid-request.")

    async def result(self) -> list[str]:
        [texts] = [texts async for texts, _ in self.responses()]
        return texts

    def _texts(self, choices: list[dict[str, Any]]) -> list[str]:
        texts = [self._prefix] * self._count
        for choice in choices:
            texts[choice["index"]] += choice["text"]
        return texts


def _check_streaming(config: Any, can_stream: bool, excluded: bool) -> None:
    if not can_stream:
        raise Refusal(
            400, "This call has one response. Stream with ModelStreamInfer or generate_stream."
        )
    if not excluded:
        raise Refusal(400, "When streaming, `exclude_input_in_output` cannot be false.")
    if (
        config.HasField("model_transaction_policy")
        and not config.model_transaction_policy.decoupled
    ):
        raise Refusal(400, "This model's Triton config is not decoupled, so it cannot stream.")


def _sampling(text: str | None, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """As in Triton, the tensor replaces the request's parameters, and numbers may be text."""
    try:
        if text is None:
            sampling = {k: v for k, v in parameters.items() if not k.startswith(_FOR_THE_SERVER)}
        else:
            sampling = msgspec.json.decode(text or "{}", type=dict[str, Any])
        if isinstance(sampling.get("structured_outputs"), str):
            sampling["structured_outputs"] = msgspec.json.decode(sampling["structured_outputs"])
        if "n" in sampling:
            sampling["n"] = msgspec.convert(sampling["n"], int, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise Refusal(400, f"The sampling parameters are not valid: {error}.") from None
    if unknown := sampling.keys() - _SAMPLING:
        known = ", ".join(sorted(_SAMPLING))
        raise Refusal(400, f"{min(unknown)[:100]!r} is not a sampling parameter. Use {known}.")
    if not 1 <= sampling.get("n", 1) <= MAX_CHOICES:
        raise Refusal(400, f"The sampling parameter n must be from 1 to {MAX_CHOICES}.")
    return sampling


def _refusal(status: int, body: bytes) -> Refusal:
    try:
        error = msgspec.json.decode(body)["error"]
        code = error.get("code")
        return Refusal(code if code in range(400, 600) else status, error["message"])
    except (msgspec.DecodeError, LookupError, TypeError, AttributeError):
        return Refusal(status, body[:1000].decode(errors="replace"))
