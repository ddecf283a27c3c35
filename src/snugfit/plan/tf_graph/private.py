"""Every use of TensorFlow's private API. Tested with 2.22."""

from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.core.protobuf import meta_graph_pb2
from tensorflow.python.eager import context, execute, record
from tensorflow.python.grappler import tf_optimizer
from tensorflow.python.ops import control_flow_util

no_gradients = record.stop_recording
optimization_barrier = gen_xla_ops.xla_optimization_barrier


def is_compiling() -> bool:
    """Whether what is being traced now is for XLA."""
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def optimized_graph(function: Any) -> Any:
    """A concrete function's graph as it will run: inlined, simplified, and with loops lowered."""
    graph = function.graph
    item = meta_graph_pb2.MetaGraphDef(graph_def=graph.as_graph_def(add_shapes=True))
    fetches = [fetch.name for fetch in (*graph.outputs, *graph.control_outputs)]
    item.collection_def["train_op"].node_list.value.extend(fetches)
    config = tf.compat.v1.ConfigProto()
    rewriting = config.graph_options.rewrite_options
    rewriting.memory_optimization = rewriting.NO_MEM_OPT  # It would add reference variables.
    rewriting.min_graph_nodes = -1
    return tf_optimizer.OptimizeGraph(config, item)


def add_node(graph: Any, node: Any, inputs: list[Any]) -> Any:
    attributes = {name: value for name, value in node.attr.items() if not name.startswith("_")}
    return graph._create_op_internal(node.op, inputs, attrs=attributes)


def run_now(operation: Any, inputs: list[Any]) -> list[Any]:
    attributes: list[Any] = []
    for attribute in operation.op_def.attr:
        read = operation._get_attr_type if attribute.type == "type" else operation.get_attr
        attributes += [attribute.name, read(attribute.name)]
    count = len(operation.outputs)
    outputs = execute.execute(operation.type, count, inputs, tuple(attributes), context.context())
    return [output.numpy() for output in outputs]


def buffer_assignment(serialized: bytes) -> Any:
    return hlo_pb2.HloProto.FromString(serialized).buffer_assignment
