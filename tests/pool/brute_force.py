"""Best fit with coalescing, written the slow and obvious way."""


class BruteForce:
    def __init__(self, start, size, split_cap=128 << 20):
        self.chunks = [(start, size, False)]
        self.split_cap = split_cap

    def allocate(self, size):
        rounded = -(-size // 256) * 256
        holes = [(room, at) for at, room, used in self.chunks if not used and room >= rounded]
        if not holes:
            return None
        room, at = min(holes)
        place = self.chunks.index((at, room, False))
        if room >= 2 * rounded or room - rounded >= self.split_cap:
            self.chunks[place : place + 1] = [
                (at, rounded, True),
                (at + rounded, room - rounded, False),
            ]
        else:
            self.chunks[place] = (at, room, True)
        return at

    def free(self, address):
        merged = []
        for at, room, used in self.chunks:
            used = used and at != address
            if merged and not used and not merged[-1][2]:
                merged[-1] = (merged[-1][0], merged[-1][1] + room, False)
            else:
                merged.append((at, room, used))
        self.chunks = merged
