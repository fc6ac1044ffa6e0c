"""The suite that every backend passes. `catalog` lists the cases and `checks` judges them."""
