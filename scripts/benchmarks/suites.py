"""The workloads that are measured. Each list was fixed before any of it was timed."""


def _conv(c: int, size: int, k: int, r: int, extra: str = "") -> str:
    return f"conv2d:c={c},h={size},w={size},k={k},r={r},pad={r // 2},bias=1,relu=1{extra}"


CORE = {
    "conv 3x3, 512 to 512, 7x7": _conv(512, 7, 512, 3),
    "conv 3x3, 64 to 64, 56x56": _conv(64, 56, 64, 3),
    "matmul 128x3072x768": "matmul:m=128,n=3072,k=768",
    "matmul 127x509x251": "matmul:m=127,n=509,k=251",
    "conv 3x3 stride 2, 64 to 128, 56x56": _conv(64, 56, 128, 3, ",stride=2"),
    "conv 7x7 stride 2, 3 to 64, 224x224": _conv(3, 224, 64, 7, ",stride=2"),
    "conv 1x1, 256 to 64, 56x56": _conv(256, 56, 64, 1),
    "depthwise 3x3, 144, 56x56": _conv(144, 56, 144, 3, ",groups=144"),
    "matmul 1x1000x512": "matmul:m=1,n=1000,k=512,bias=1",
    "int8 matmul 128x3072x768": "matmul:m=128,n=3072,k=768,dtype=int8",
    "int8 conv 3x3, 64 to 64, 56x56": "conv2d:c=64,h=56,w=56,k=64,r=3,pad=1,dtype=int8",
}

# Further layers of ResNet-50, MobileNetV2 and BERT-base.
LAYERS = {
    "ResNet conv 3x3, 128, 28x28": _conv(128, 28, 128, 3),
    "ResNet conv 3x3, 256, 14x14": _conv(256, 14, 256, 3),
    "ResNet conv 3x3, 256, 14x14, batch 8": _conv(256, 14, 256, 3, ",n=8"),
    "ResNet conv 3x3 stride 2, 256, 28x28": _conv(256, 28, 256, 3, ",stride=2"),
    "ResNet conv 1x1, 64 to 256, 56x56": _conv(64, 56, 256, 1),
    "ResNet conv 1x1, 1024 to 256, 14x14": _conv(1024, 14, 256, 1),
    "ResNet conv 1x1, 512 to 2048, 7x7": _conv(512, 7, 2048, 1),
    "ResNet conv 1x1 stride 2, 512 to 1024, 28x28": _conv(512, 28, 1024, 1, ",stride=2"),
    "MobileNet conv 3x3 stride 2, 3 to 32, 224x224": _conv(3, 224, 32, 3, ",stride=2"),
    "MobileNet conv 1x1, 24 to 144, 56x56": _conv(24, 56, 144, 1),
    "MobileNet conv 1x1, 960 to 160, 7x7": _conv(960, 7, 160, 1),
    "MobileNet depthwise stride 2, 96, 112x112": _conv(96, 112, 96, 3, ",groups=96,stride=2"),
    "MobileNet depthwise, 576, 14x14": _conv(576, 14, 576, 3, ",groups=576"),
    "BERT matmul 128x768x3072": "matmul:m=128,n=768,k=3072,bias=1",
    "BERT matmul 77x768x768": "matmul:m=77,n=768,k=768,bias=1",
    "BERT attention 12 of 128x128x64": "matmul:batch=12,m=128,n=128,k=64,const_b=0",
    "int8 BERT matmul 77x768x768": "matmul:m=77,n=768,k=768,dtype=int8",
}

SUITES = {"core": CORE, "layers": LAYERS, "all": CORE | LAYERS}

# For the comparisons that tune each layer for minutes.
COMPARED = {
    name: CORE[name]
    for name in (
        "conv 3x3, 512 to 512, 7x7",
        "conv 3x3, 64 to 64, 56x56",
        "matmul 128x3072x768",
        "matmul 127x509x251",
        "conv 3x3 stride 2, 64 to 128, 56x56",
        "conv 1x1, 256 to 64, 56x56",
    )
}

# For the search. Each has a neighbour of its own kind. The estimate was improved with timings of
# the 1x1 and depthwise layers, and checked on the first matmul and the last attention product.
UNSEEN = {
    "conv 3x3, 96 to 96, 30x40": "conv2d:c=96,h=30,w=40,k=96,r=3,pad=1,bias=1,relu=1",
    "conv 3x3, 192 to 192, 15x20": "conv2d:c=192,h=15,w=20,k=192,r=3,pad=1,bias=1,relu=1",
    "conv 1x1, 192 to 48, 40x40": _conv(192, 40, 48, 1),
    "conv 1x1, 384 to 96, 20x20": _conv(384, 20, 96, 1),
    "conv 3x3 stride 2, 48 to 96, 40x40": _conv(48, 40, 96, 3, ",stride=2"),
    "conv 3x3 stride 2, 96 to 192, 20x20": _conv(96, 20, 192, 3, ",stride=2"),
    "depthwise 5x5, 120, 28x28": _conv(120, 28, 120, 5, ",groups=120"),
    "depthwise 5x5, 240, 14x14": _conv(240, 14, 240, 5, ",groups=240"),
    "matmul 197x384x384": "matmul:m=197,n=384,k=384,bias=1",
    "matmul 50x640x1280": "matmul:m=50,n=640,k=1280,bias=1",
    "attention 6 of 197x197x64": "matmul:batch=6,m=197,n=197,k=64,const_b=0",
    "attention 8 of 100x100x32": "matmul:batch=8,m=100,n=100,k=32,const_b=0",
}
