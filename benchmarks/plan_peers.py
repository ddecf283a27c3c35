"""Prints what the usual tools say that a script needs: the formula for Keras, or torchinfo."""

import math
import runpy
import sys
from pathlib import Path


def formula(script):
    """Each layer's outputs times the batch, and the parameters, at four bytes a value."""
    import keras

    def fit(model, x, y=None, batch_size=None, **_):
        batch = (
            next(iter(x))[0] if y is None else keras.tree.map_structure(lambda a: a[:batch_size], x)
        )
        values, call = [], keras.Layer.__call__

        def counted(layer, *args, **kwargs):
            outputs = call(layer, *args, **kwargs)
            if not isinstance(layer, keras.Model) and "cell" not in layer.name:
                values.extend(math.prod(out.shape) for out in keras.tree.flatten(outputs))
            return outputs

        model(batch)
        keras.Layer.__call__ = counted
        model(batch)
        print(4 * (sum(values) + model.count_params()))
        sys.exit()

    keras.Model.fit = fit
    runpy.run_path(script)


def torchinfo(script):
    import torch
    import torchinfo

    def summarize(module, inputs):
        hook.remove()
        found = torchinfo.summary(module, input_data=inputs, verbose=0)
        print(found.total_input + found.total_output_bytes + found.total_param_bytes)
        sys.exit()

    hook = torch.nn.modules.module.register_module_forward_pre_hook(summarize)
    runpy.run_path(script)


if __name__ == "__main__":
    (formula if "keras" in Path(sys.argv[1]).read_text() else torchinfo)(sys.argv[1])
