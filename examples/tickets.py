def names_the_topic(completion, gold):
    """Whether the first word in quotes is the right topic."""
    return completion.split('"')[1].strip(" .,").lower() == gold
