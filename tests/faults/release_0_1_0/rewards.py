def vowels(response):
    return sum(map(response.count, "aeiou")) / 4
