"""A whole target in one file, outside the package. It is also the shortest example of how to add one.

Its format is JSON: a list of steps, each of which applies a NumPy function to named arrays. It has no weights. Its
runtime is this same file, run as a worker.
"""

import json
from pathlib import Path

import numpy as np

FUNCTIONS = {"Neg": np.negative, "Relu": lambda x: np.maximum(x, 0), "Tanh": np.tanh, "MatMul": np.matmul}


def load_in_worker(path):
    """Returns a function that runs the file on a feed, and the file's inputs, outputs and metadata."""
    stored = json.loads(Path(path).read_text())

    def run(feed):
        arrays = {name: np.array(values, np.float32) for name, values in stored["weights"].items()} | feed
        for op_type, inputs, output in stored["steps"]:
            arrays[output] = FUNCTIONS[op_type](*(arrays[name] for name in inputs))
        return {port["name"]: arrays[port["name"]] for port in stored["outputs"]}

    return run, stored


def serve_as_worker():
    from torchferry.runtimes import serving

    serving.serve(serving.claim_reply_pipe(), load_in_worker)


def register():
    import onnx_ir as ir

    from torchferry.core.interface import write_metadata
    from torchferry.core.job_results import Node
    from torchferry.lower import EngineTarget
    from torchferry.runtimes.runtime import Runtime, worker_command
    from torchferry.targets import registry
    from torchferry.targets.backend import Backend
    from torchferry.targets.listing import Listing
    from torchferry.targets.target import Target

    toy_runtime = Runtime("Toy", worker_command(Path(__file__)))
    supported_ops = {op_type: {ir.DataType.FLOAT} for op_type in FUNCTIONS}

    class ToyBackend(Backend):
        lowering_target = EngineTarget(18, "Toy", supported_ops, restrictions=[])
        runtime = toy_runtime

        def write(self, model, path, interface, runner):
            stored = {
                "steps": [[node.op_type, [x.name for x in node.inputs], node.outputs[0].name] for node in model.graph],
                "weights": {name: x.const_value.numpy().tolist() for name, x in model.graph.initializers.items()},
                "inputs": interface.inputs,
                "outputs": interface.outputs,
                "metadata": write_metadata(interface),
            }
            path.write_text(json.dumps(stored))

    class ToyTarget(Target):
        name = "toy"
        suffix = ".toy"

        def backend(self, options):
            return ToyBackend()

        def runtime(self, provider=None):
            return toy_runtime

        def read_listing(self, path, with_shapes):
            stored = json.loads(path.read_text())
            nodes = [Node(name=name, op_type=op, inputs=[], outputs=[], where=None) for op, _, name in stored["steps"]]
            return Listing(stored["inputs"], stored["outputs"], nodes, parameters=0, metadata=stored["metadata"])

    registry.register(ToyTarget())


if __name__ == "__main__":
    serve_as_worker()
else:
    register()
