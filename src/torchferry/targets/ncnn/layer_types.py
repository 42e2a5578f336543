"""ncnn's layers as its files spell them: the number of each parameter, and how each weight is stored.

The numbers are from `load_param` in ncnn's `src/layer/*.cpp`, and the order of the weights from `load_model`.
"""

from __future__ import annotations

#: The parameter of every layer that gives the shapes of its results, if they are fixed.
SHAPE_HINTS = 30

_ACTIVATION = {"activation_type": 9, "activation_params": 10}
_WINDOW_2D = {
    **{"num_output": 0, "bias_term": 5, "weight_data_size": 6, "group": 7},
    **{"kernel_w": 1, "dilation_w": 2, "stride_w": 3, "pad_before_w": 4, "pad_after_w": 15},
    **{"kernel_h": 11, "dilation_h": 12, "stride_h": 13, "pad_before_h": 14, "pad_after_h": 16},
    **_ACTIVATION,
}
_WINDOW_3D = _WINDOW_2D | {"kernel_d": 21, "dilation_d": 22, "stride_d": 23, "pad_before_d": 24, "pad_after_d": 17}
_OUTPUT_PADDING = {"output_pad_w": 18, "output_pad_h": 19}
_POOL_2D = {
    **{"pooling_type": 0, "global_pooling": 4, "pad_mode": 5, "count_include_pad": 6},
    **{"kernel_w": 1, "stride_w": 2, "pad_before_w": 3, "pad_after_w": 14},
    **{"kernel_h": 11, "stride_h": 12, "pad_before_h": 13, "pad_after_h": 15},
}
_SIZES = {"w": 0, "h": 1, "d": 11, "c": 2}
_RECURRENT = {"num_output": 0, "weight_data_size": 1, "direction": 2}


def _each(names: str, parameters: dict[str, int]) -> dict[str, dict[str, int]]:
    return dict.fromkeys(names.split(), parameters)


PARAMETERS: dict[str, dict[str, int]] = {
    **_each("Erf Exp Log MatMul Mish Sigmoid Split Swish TanH", {}),
    **_each("Input MemoryData", _SIZES),
    **_each("Convolution ConvolutionDepthWise DeformableConv2D", _WINDOW_2D | {"dynamic_weight": 19, "featmask": 31}),
    **_each("Convolution3D ConvolutionDepthWise3D", _WINDOW_3D),
    **_each("Deconvolution DeconvolutionDepthWise", _WINDOW_2D | _OUTPUT_PADDING),
    **_each("Deconvolution3D DeconvolutionDepthWise3D", _WINDOW_3D | _OUTPUT_PADDING | {"output_pad_d": 20}),
    **_each("GRU LSTM RNN", _RECURRENT),
    **_each("HardSigmoid HardSwish", {"alpha": 0, "beta": 1}),
    **_each("LayerNorm RMSNorm", {"affine_size": 0, "eps": 1, "affine": 2}),
    **_each("Concat CumulativeSum", {"axis": 0}),
    "BatchNorm": {"channels": 0},
    "BinaryOp": {"operation": 0, "with_scalar": 1, "scalar": 2},
    "Clip": {"min": 0, "max": 1},
    "Crop": {"starts": 9, "ends": 10, "axes": 11, "starts_expr": 19, "ends_expr": 20, "axes_expr": 21},
    "Dequantize": {"scale_data_size": 0},
    "ELU": {"alpha": 0},
    "Embed": {"num_output": 0, "input_dim": 1, "weight_data_size": 3},
    "Flip": {"axes": 0},
    "GELU": {"fast_gelu": 0},
    "Gemm": {"trans_b": 3, "constant_b": 5, "constant_c": 6, "n": 8, "k": 9, "broadcast_type_c": 10},
    "GridSample": {"sample_type": 0, "padding_mode": 1, "align_corner": 2},
    "GroupNorm": {"group": 0, "channels": 1, "eps": 2},
    "InnerProduct": {"num_output": 0, "bias_term": 1, "weight_data_size": 2, **_ACTIVATION},
    "Interp": {"resize_type": 0, "output_height": 3, "output_width": 4, "align_corner": 6, "size_expr": 9},
    "Padding": {"top": 0, "bottom": 1, "left": 2, "right": 3, "type": 4, "value": 5},
    "Permute": {"order_type": 0},
    "PixelShuffle": {"upscale_factor": 0},
    "Pooling": _POOL_2D,
    "Pooling3D": _POOL_2D | {"kernel_d": 21, "stride_d": 22, "pad_before_d": 23, "pad_after_d": 16},
    "Power": {"power": 0},
    "PReLU": {"num_slope": 0},
    "Reduction": {"operation": 0, "reduce_all": 1, "axes": 3, "keepdims": 4, "fixbug0": 5},
    "ReLU": {"slope": 0},
    "Reshape": _SIZES | {"shape_expr": 6},
    "ShuffleChannel": {"group": 0},
    "Slice": {"slices": 0, "axis": 1},
    "Softmax": {"axis": 0, "fixbug0": 1},
    "Threshold": {"threshold": 0},
    "Tile": {"axis": 0, "tiles": 1},
    "UnaryOp": {"operation": 0},
}

#: Layers whose weights are a tensor with the output channels first, and a bias. All of them can apply an activation.
CONVOLUTIONS = frozenset(name for name, parameters in PARAMETERS.items() if "activation_type" in parameters)

#: How many of a layer's weights, from the first on, start with a flag that names their type. Those may be float16.
FLAGGED_WEIGHTS = dict.fromkeys(CONVOLUTIONS, 1) | {"Embed": 1, "Gemm": 2, "GRU": 3, "LSTM": 3, "RNN": 3}

#: The values of `operation`. A name that starts with R has its operands swapped.
BINARY_OPERATIONS = {"Add": 0, "Sub": 1, "Mul": 2, "Div": 3, "Max": 4, "Min": 5, "RSub": 7, "RDiv": 8}
UNARY_OPERATIONS = {
    **{"Abs": 0, "Neg": 1, "Floor": 2, "Ceil": 3, "Square": 4, "Sqrt": 5, "Sin": 9, "Cos": 10, "Tan": 11},
    **{"Asin": 12, "Acos": 13, "Atan": 14, "Round": 18, "Trunc": 19, "Log1p": 27},
}

#: The bit of `featmask` that keeps a convolution from using Winograd's algorithm.
NO_WINOGRAD = 1 << 6

#: Interp's `resize_type` for the nearest pixel.
NEAREST = 1

#: The names of a blob's axes for each rank, from the outermost in.
AXIS_NAMES = {1: "w", 2: "hw", 3: "chw", 4: "cdhw"}
