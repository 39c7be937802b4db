"""Small ONNX files, written in ONNX's own text form."""

from pathlib import Path

import numpy as np
from onnx import numpy_helper, parser


def graph(text, **weights):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in weights.items())
    return model


def convolution():
    """Takes pictures of any height and width from 7 on."""
    kernel = np.random.default_rng(0).normal(size=(4, 3, 7, 7)).astype(np.float32)
    text = """(float[n, 3, h, w] pixels) => (float[n, 4] features) {
        maps = Conv (pixels, kernel)
        pooled = GlobalAveragePool (maps) features = Flatten (pooled) }"""
    return graph(text, kernel=kernel)


def classifier(zipmap=False):
    """Of scikit-learn's iris data."""
    from skl2onnx import to_onnx
    from sklearn.datasets import load_iris
    from sklearn.linear_model import LogisticRegression

    rows, labels = load_iris(return_X_y=True)
    fitted = LogisticRegression(max_iter=500).fit(rows, labels)
    return to_onnx(fitted, rows[:1].astype(np.float32), options={"zipmap": zipmap})


def write_onnx(repository, name, model, config=None, version=1, file="model.onnx"):
    (path := Path(repository, name, str(version), file)).parent.mkdir(parents=True)
    path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    if config is not None:
        Path(repository, name, "config.pbtxt").write_text(config)
    return path
