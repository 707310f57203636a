"""CudnnConv2d and SafeEmbedding against torch at its best: python -m benchmarks.layers

Both sides are bfloat16, channels-last and captured in CUDA graphs, and torch has
`cudnn.benchmark`. Times are microseconds for a forward and a backward pass.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from rlbuffers.ops import CudnnConv2d, SafeEmbedding, safe_gather

Step = Callable[[], object]
Row = tuple[str, Step, Step, Callable[[], str]]  # label, torch's step, ours, the path ours took

LAST = torch.channels_last
NATURE = [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]
# Each distinct layer: channels in and out, kernel, stride, and the side of its input.
IMPALA = [(3, 16, 3, 1, 64), (16, 16, 3, 1, 32), (16, 32, 3, 1, 32)]
IMPALA += [(32, 32, 3, 1, 16), (32, 32, 3, 1, 8)]
RESNET = [(3, 64, 7, 2, 224), (64, 64, 3, 1, 56)]
for width, side in ((64, 56), (128, 28), (256, 14)):
    RESNET += [(width, 2 * width, 3, 2, side), (width, 2 * width, 1, 2, side)]
    RESNET += [(2 * width, 2 * width, 3, 1, side // 2)]


def training_step(forward: Callable[[], Tensor], leaves: list[Tensor]) -> Step:
    def output() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            return forward()

    grad = torch.randn_like(output())
    return lambda: torch.autograd.grad(output(), leaves, grad)


def path_of(*layers: nn.Module) -> Callable[[], str]:
    convs = [layer for layer in layers if isinstance(layer, CudnnConv2d)]
    return lambda: " ".join(conv.explain().partition(":")[0] for conv in convs)


def nature_row(batch: int, parameters: torch.dtype, *, from_bytes: bool) -> Row:
    theirs, ours = nn.Sequential(), nn.Sequential()
    for shape in NATURE:
        theirs.extend([nn.Conv2d(*shape), nn.ReLU(inplace=True)])
        scale = 1 / 255 if from_bytes and not ours else 1
        ours.append(CudnnConv2d(*shape, activation="relu", input_scale=scale))
    for net in (theirs, ours):
        net.to("cuda", parameters, memory_format=LAST)  # type: ignore[call-overload]
    frames = torch.randint(256, (batch, 4, 84, 84), dtype=torch.uint8, device="cuda")
    image = (frames / 255).to(torch.bfloat16, memory_format=LAST)

    def their_input() -> Tensor:
        return torch.mul(frames, 1 / 255, out=image) if from_bytes else image

    kind = f"{'uint8' if from_bytes else 'bfloat16'} input, {str(parameters)[6:]} weights"
    return (
        f"Nature CNN, batch {batch}, {kind}",
        training_step(lambda: theirs(their_input()), list(theirs.parameters())),
        training_step(lambda: ours(frames if from_bytes else image), list(ours.parameters())),
        path_of(*ours),
    )


def nature() -> Iterator[Row]:
    for batch in (32, 512):
        yield nature_row(batch, torch.bfloat16, from_bytes=False)
        yield nature_row(batch, torch.float32, from_bytes=False)
        yield nature_row(batch, torch.float32, from_bytes=True)


def layer_row(network: str, batch: int, shape: tuple[int, ...], *, bias: bool) -> Row:
    channels, filters, kernel, stride, side = shape
    image = torch.randn(batch, channels, side, side, device="cuda")
    image = image.to(torch.bfloat16, memory_format=LAST).requires_grad_(channels > 3)

    def prepare(kind: type[nn.Conv2d]) -> tuple[nn.Module, Step]:
        conv = kind(channels, filters, kernel, stride, kernel // 2, bias=bias)
        conv.to("cuda", memory_format=LAST)  # type: ignore[call-overload]
        leaves = [leaf for leaf in (image, *conv.parameters()) if leaf.requires_grad]
        return conv, training_step(lambda: conv(image), leaves)

    (_, their_step), (ours, our_step) = prepare(nn.Conv2d), prepare(CudnnConv2d)
    label = (
        f"{network}, batch {batch}, {channels} to {filters}, {kernel}x{kernel}/{stride} on {side}"
    )
    return label, their_step, our_step, path_of(ours)


def impala() -> Iterator[Row]:
    return (layer_row("IMPALA", 256, shape, bias=True) for shape in IMPALA)


def resnet() -> Iterator[Row]:
    return (layer_row("ResNet-18", 64, shape, bias=False) for shape in RESNET)


def embedding_row(rows: int, width: int, count: int) -> Row:
    ids = torch.randint(rows, (count,), device="cuda")

    def step(kind: type[nn.Embedding]) -> Step:
        table = kind(rows, width, device="cuda")
        return training_step(lambda: table(ids), [table.weight])

    return f"Embedding {rows} x {width}, {count} ids", step(nn.Embedding), step(SafeEmbedding), str


def indexing() -> Iterator[Row]:
    for shape in ((500, 32, 32), (500, 32, 256), (11, 8, 12_544), (50_000, 768, 8192)):
        yield embedding_row(*shape)
    values = torch.randn(256, 18, device="cuda", requires_grad=True)
    actions = torch.randint(18, (256, 1), device="cuda")
    yield (
        "gather from 256 x 18",
        training_step(lambda: torch.gather(values, 1, actions), [values]),
        training_step(lambda: safe_gather(values, 1, actions), [values]),
        str,
    )


def capture(step: Step, repeats: int) -> Step:
    graph = torch.cuda.CUDAGraph()
    for _ in range(3):
        step()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(repeats):
            step()
    return graph.replay


def compare(theirs: Step, ours: Step, *, captured: bool, repeats: int = 10) -> list[float]:
    """The median time of each. They take turns, so that both meet the same clock speeds."""
    jobs = [capture(step, repeats) if captured else step for step in (theirs, ours)]
    steps_a_job = repeats if captured else 1
    samples: list[list[float]] = [[], []]
    for _ in range(9):
        for job, times in zip(jobs, samples, strict=True):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(10):
                job()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - began) * 1e6 / (10 * steps_a_job))
    return [statistics.median(times) for times in samples]


SUITES = {"nature": nature, "impala": impala, "resnet": resnet, "indexing": indexing}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--eager", action="store_true", help="add times without capture")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a CUDA GPU.\n")
    torch.backends.cudnn.benchmark = True
    versions = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"{torch.cuda.get_device_name()}, {versions}\n")
    print("| case | torch | ours | speed-up | path |\n|---|---|---|---|---|")
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        for suite in arguments.only:
            for label, theirs, ours, path in SUITES[suite]():
                for captured in (True, False) if arguments.eager else (True,):
                    slow, fast = compare(theirs, ours, captured=captured)
                    case = label if captured else f"{label}, eager"
                    print(
                        f"| {case} | {slow:.1f} | {fast:.1f} | {slow / fast:.2f} | {path()} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
