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
        Tile(128, 128, 16, 8, 4),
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
    """The largest suitable tile that still fills the GPU."""
    tiles = suitable_tiles(product)
    return next((tile for tile in tiles if tile_count(product, tile) >= FULL_GRID), tiles[-1])


@lru_cache(maxsize=4096)
def weight_grad_tile(product: Product) -> Tile:
    """The largest suitable tile that fills the GPU with splits long enough to repay their sums."""
    tiles = [tile for tile in suitable_tiles(product) if tile.rows < 2 * product.rows]
    tiles = tiles or [suitable_tiles(product)[-1]]
    long_splits = max(1, product.depth // 2048)
    filling = (tile for tile in tiles if tile_count(product, tile) * long_splits >= FULL_GRID)
    return next(filling, tiles[-1])


@lru_cache(maxsize=4096)
def split_length(product: Product, tile: Tile) -> int:
    """The share of the weight gradient's reduction that one program takes, in whole tiles."""
    splits = max(1, 2 * FULL_GRID // tile_count(product, tile))
    steps = max(ceil_div(ceil_div(product.depth, tile.depth), splits), 8)
    return steps * tile.depth
