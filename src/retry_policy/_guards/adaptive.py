

class Adaptive:
    learns = True
    memory = 600.0
    most_at_once = 1
    slack = 0.005

    def backlog(self, load: float) -> float:
        return 0.0
