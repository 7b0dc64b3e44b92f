"""Tile choice, as pure functions of a matrix product's shape and its arithmetic."""

from functools import lru_cache
from typing import Literal, NamedTuple

Arithmetic = Literal["half", "tf32", "ieee"]

# Enough programs to give every multiprocessor of an H100 one.
FULL_GRID = 132


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    slices: int = 1  # of each step, which the warps sum side by side


# Largest first. Each fits in 99 KiB of shared memory, the least of the supported GPUs.
TILES: dict[Arithmetic, tuple[Tile, ...]] = {
    "half": (
        Tile(128, 128, 64, 8, 3),
        Tile(128, 64, 64, 8, 3),
        Tile(64, 64, 64, 4, 4),
        Tile(64, 32, 64, 4, 4),
        Tile(64, 16, 32, 4, 4),
    ),
    "tf32": (
        Tile(128, 128, 32, 8, 3),
        Tile(128, 64, 32, 8, 3),
        Tile(64, 64, 32, 4, 4),
        Tile(64, 32, 32, 4, 4),
        Tile(64, 16, 32, 4, 4),
    ),
    "ieee": (
        Tile(64, 64, 16, 8, 2),
        Tile(64, 16, 16, 4, 2),
    ),
}

# For a long sum with few outputs. Splitting it between programs would take a second launch.
SLICED_TILES: dict[Arithmetic, Tile] = {
    "half": Tile(16, 16, 512, 8, 3, slices=8),
    "tf32": Tile(16, 16, 256, 8, 3, slices=8),
    "ieee": Tile(16, 16, 128, 8, 3, slices=8),
}

# They take 192 KiB of Hopper's shared memory. Only the tuner tries them.
HOPPER_TILES: dict[Arithmetic, Tile] = {
    "half": Tile(256, 128, 64, 8, 4),
    "tf32": Tile(256, 128, 32, 8, 4),
}

# With under four warps Hopper takes its older tensor-core instruction, which needs no transposing.
UNTRANSPOSED_TF32_TILE = Tile(128, 64, 16, 2, 4)

ALL_TILES: dict[Arithmetic, tuple[Tile, ...]] = {
    "half": (*TILES["half"], SLICED_TILES["half"], HOPPER_TILES["half"]),
    "tf32": (*TILES["tf32"], SLICED_TILES["tf32"], HOPPER_TILES["tf32"], UNTRANSPOSED_TF32_TILE),
    "ieee": (*TILES["ieee"], SLICED_TILES["ieee"]),
}


class Product(NamedTuple):
    """`batches` independent products of a (rows, depth) and a (depth, columns) matrix."""

    rows: int
    columns: int
    depth: int
    batches: int
    arithmetic: Arithmetic


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def tile_count(product: Product, tile: Tile) -> int:
    rows, columns = ceil_div(product.rows, tile.rows), ceil_div(product.columns, tile.columns)
    return rows * columns * product.batches


def suitable_tiles(product: Product) -> tuple[Tile, ...]:
    """The tiles worth trying. They do not depend on the batch, which bounds the compiles."""
    tiles = TILES[product.arithmetic]
    not_half_empty = [tile for tile in tiles if tile.columns < 2 * product.columns]
    return tuple(not_half_empty[:3]) or tiles[-1:]


@lru_cache(maxsize=4096)
def conv_tile(product: Product) -> Tile:
    """The largest suitable tile that still fills the GPU, or else one that shortens the wait."""
    suitable = suitable_tiles(product)
    # Halving 32 columns only gathers each patch twice, and is one more kernel to compile.
    tiles = [tile for tile in suitable if tile.columns >= 32] or suitable
    tile = next((tile for tile in tiles if tile_count(product, tile) >= FULL_GRID), tiles[-1])
    sliced = SLICED_TILES[product.arithmetic]
    waits = tile_count(product, tile) < 64 and product.depth > 16 * tile.depth
    # Small tiles reread their operands, which outweighs the gain past a few on each multiprocessor.
    return sliced if waits and tile_count(product, sliced) <= 4 * FULL_GRID else tile


def hopper_tiles(product: Product) -> list[Tile]:
    tile = HOPPER_TILES.get(product.arithmetic)
    fits = tile and tile.rows < 2 * product.rows and tile.columns < 2 * product.columns
    return [tile] if tile and fits else []


def conv_candidates(product: Product, on_hopper: bool) -> list[Tile]:
    large = hopper_tiles(product) if on_hopper else []
    filling = [tile for tile in large if 2 * tile_count(product, tile) >= FULL_GRID]
    return list(dict.fromkeys([*filling, *suitable_tiles(product), conv_tile(product)]))


def weight_grad_candidates(product: Product, on_hopper: bool) -> list[Tile]:
    extra = hopper_tiles(product) + [UNTRANSPOSED_TF32_TILE] * (product.arithmetic == "tf32")
    # Where the sum is short, the partial sums of a large tile cost more than it can save.
    return [*(extra if on_hopper and product.depth >= 2048 else ()), *suitable_tiles(product)]


@lru_cache(maxsize=4096)
def weight_grad_tile(product: Product) -> Tile:
    """The largest suitable tile that fills the GPU with splits long enough to repay their sums."""
    tiles = [tile for tile in suitable_tiles(product) if tile.rows < 2 * product.rows]
    tiles = tiles or [suitable_tiles(product)[-1]]
    long_splits = max(1, product.depth // 2048)
    filling = (tile for tile in tiles if tile_count(product, tile) * long_splits >= FULL_GRID)
    return next(filling, tiles[-1])


def programs_per_split(product: Product, tile: Tile, with_bias: bool) -> int:
    """In the weight gradient, where the bias takes one more row of tiles."""
    return tile_count(product._replace(rows=product.rows + with_bias * tile.rows), tile)


@lru_cache(maxsize=4096)
def split_length(product: Product, tile: Tile, with_bias: bool, pairs: int = 1) -> int:
    """The share of the weight gradient's reduction that one program takes, in whole tiles."""
    slots = FULL_GRID * (1 if tile in HOPPER_TILES.values() else 2)
    splits = max(1, slots // (pairs * programs_per_split(product, tile, with_bias)))
    steps = max(ceil_div(ceil_div(product.depth, tile.depth), splits), 8)
    return steps * tile.depth
