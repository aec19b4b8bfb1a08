"""The five network protocols, over any native modules."""
