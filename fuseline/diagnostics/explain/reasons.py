"""Says in plain words why a compiled version did not fit a call, given the text of the guard that failed."""

import re

# The first pattern that matches a whole guard gives its sentence. Any other guard is quoted as it is.
_SENTENCES = {
    r"tensor '(.+)' size mismatch at index (\d+)\. expected (\d+), actual (\d+).*": (
        "dimension {1} of {0} has the size {3}, not {2}"
    ),
    r"tensor '(.+)' stride mismatch at index (\d+)\. expected (\d+), actual (\d+).*": (
        "dimension {1} of {0} has the stride {3}, not {2}"
    ),
    r"tensor '(.+)' rank mismatch\. expected (\d+), actual (\d+).*": "{0} has the rank {2}, not {1}",
    r"tensor '(.+)' dtype mismatch\. expected (\w+), actual (\w+).*": "{0} has the type {2}, not {1}",
    r"tensor '(.+)' requires_grad mismatch\. expected requires_grad=0.*": "{0} now requires gradients",
    r"tensor '(.+)' requires_grad mismatch.*": "{0} no longer requires gradients",
    r"tensor '(.+)' dispatch key set mismatch.*": "{0} has another device, or inference mode has changed",
    r"GLOBAL_STATE changed: (.+)": "a setting of PyTorch's has changed: {0}",
    r"2 <= (\S+)\.size\(\)\[(\d+)\]": "dimension {1} of {0} has the size 1 or 0, which gets its own version",
    r"(\S+)\.size\(\)\[(\d+)\] == (\d+)": "dimension {1} of {0} no longer has the size {2}",
    r"len\((.+)\) [=!]= (\d+)": "{0} no longer has the length {1}",  # Dynamo spells this failure both ways
    r"KeyError on (.+)": "{0} is missing",
    r"not ___dict_contains\((.+?), (.+)\)": "{1} now has the key {0}",
    r"___dict_contains\((.+?), (.+)\)": "{1} no longer has the key {0}",
    r"___check_type_id\((.+?), \d+\).*": "{0} has another type",
    r"___check_obj_id\((.+?), \d+\).*": "{0} is another object",
    r"not (\S+)": "{0} is no longer empty",
    r"(\S+) (?:==|is) (None|True|False|-?[\d.]+|'.*')": "{0} is no longer {1}",
    r"(the .+ are) as they were": "{0} not as they were",
}
_VARIABLE = re.compile(r"\b[LG]\['(\w+)'\]")  # a local or a global, as Dynamo writes it
_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")


def in_plain_words(guard: str) -> str:
    text = _MEMBER.sub(r".\1", _VARIABLE.sub(r"\1", guard.partition("  # ")[0].strip()))
    for pattern, sentence in _SENTENCES.items():
        if match := re.fullmatch(pattern, text, re.DOTALL):
            return sentence.format(*match.groups())
    return f"this no longer holds: {text}"
