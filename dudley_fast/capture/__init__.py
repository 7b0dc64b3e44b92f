"""From a module to graphs, and from those to the fused ops."""
