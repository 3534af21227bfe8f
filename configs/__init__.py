"""The recipes, installed as `reidzoo.configs`."""
