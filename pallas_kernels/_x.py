X: dict = {}
