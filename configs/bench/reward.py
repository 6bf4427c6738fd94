def high_words(response: str) -> float:
    """The share of the words that are from the last quarter of the tiny model's 512."""
    numbers = [int(word[1:]) for word in response.split()]
    return sum(number >= 384 for number in numbers) / max(len(numbers), 1)
