"""The layers of a quantized model that a chip with rows can run, found on its operators."""
