"""The cases, one model family to a module. Peers are imported only when they run."""
