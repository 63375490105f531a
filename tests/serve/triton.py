"""Asking for text with Triton's own clients."""

import json
import queue

import numpy as np
import tritonclient.grpc


def inputs(api, prompt, sampling=None, shape=(1,), options=(), **flags):
    texts = {"text_input": prompt, "sampling_parameters": sampling and json.dumps(sampling)}
    tensors = []
    for name, value in (texts | flags).items():
        if value is not None:
            datatype, dtype = ("BOOL", bool) if name in flags else ("BYTES", object)
            tensors.append(tensor := api.InferInput(name, list(shape), datatype))
            tensor.set_data_from_numpy(np.full(shape, value, dtype=dtype), **dict(options))
    return tensors


def texts(result):
    elements = result.as_numpy("text_output").flatten()
    return [each.decode() if isinstance(each, bytes) else each for each in elements]


def open_stream(client, headers=None):
    """Returns a function that gives the next result, or error."""
    results = queue.Queue()
    client.start_stream(lambda result, error: results.put(result or error), headers=headers)
    return lambda: results.get(timeout=120)


def is_final(result):
    return result.get_response().parameters["triton_final_response"].bool_param


def streamed(address, model, prompt, sampling=None, headers=None):
    """The text of each response."""
    with tritonclient.grpc.InferenceServerClient(address) as client:
        take = open_stream(client, headers)
        client.async_stream_infer(model, inputs(tritonclient.grpc, prompt, sampling, stream=True))
        results = [take()]
        while not is_final(results[-1]):
            results.append(take())
    return [texts(result) for result in results]


def events(response):
    return [
        json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")
    ]
