"""One spelling for the many ways to write the same thing. Text in, text out, nothing evaluated."""

import re
import unicodedata

_SIGNS = str.maketrans(
    dict.fromkeys("−–—‐‑‒﹣", "-")
    | dict.fromkeys("·⋅∙∗", r"\cdot ")
    | dict.fromkeys("\u200b\u200c\u200d\ufeff$€£¥", "")
    | {"×": r"\times ", "÷": "/", "⁄": "/", "∕": "/", "√": r"\sqrt ", "∛": r"\sqrt[3] ", "∞": r"\infty "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "±": r"\pm ", "∪": r"\cup ", "∈": r"\in "}
    | {"∅": r"\emptyset ", "°": r"^\circ ", "⟨": "(", "⟩": ")", "~": " ", "π": r"\pi ", "θ": r"\theta "}
    | {"α": r"\alpha ", "β": r"\beta ", "γ": r"\gamma ", "λ": r"\lambda ", "μ": r"\mu ", "ω": r"\omega "}
)
_FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|exp|log|ln|sqrt"
_ARGUMENT = r"(\{[^{}]*\}|\\[a-zA-Z]+|[^\s\\{}])"


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _braced(text: str) -> str:
    return text if text.startswith("{") else f"{{{text}}}"


# Before Unicode folding, which would turn 2² into 22 and 1½ into 11/2.
_SUPERSCRIPTS = re.compile("[⁺⁻⁰¹²³⁴-⁹ⁿ]+")
_SUBSCRIPTS = re.compile("[₀-₉]+")
_VULGAR = re.compile("[¼-¾⅐-⅞]")

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\(?:\[[\d.]+(?:pt|ex|em|mm)\])?", r" \\newline "),  # so that no later rule takes half of it
        (r"\\[()\[\]]|\\(?:left|right)\.|\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle)(?![a-zA-Z])", ""),
        (r"(?<=\d)(?:\{,\}|,\\! ?|\\[,; ] ?)(?=\d{3}(?!\d))", ""),
        (r"\{,\}", ","),
        (r"\\[,;: ]|\\q?quad(?![a-zA-Z])", " "),
        (r"\\!|\\(?:euro|pounds)(?![a-zA-Z])", ""),
        (r"\s+", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\[dt]binom", r"\\binom"),
        (r"\\(le|ge|ne)q(?:slant)?(?![a-zA-Z])", r"\\\1 "),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"\\varnothing|\\\{ ?\\\}", r"\\emptyset "),
        (r"\\(?:mathbf|boldsymbol|mathit|bm|underline) ?\{([^{}]*)\}", r" \1"),
        (r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|mbox|mathrm) ?\{", r"\\text{"),
        (r"\\text\{ ?([eij]|\\pi) ?\}", r" \1"),
        (r"\\text\{ ?\}", " "),
        (r"\\?%|\\text\{ ?\\?% ?\}", r"\\%"),
        (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", r"^\\circ "),
        (r"(?<![\d.])\d{1,3}(?: \d{3})+(?![\d/])", lambda m: m[0].replace(" ", "")),
        # Python's spellings
        (r"\b(?:np|numpy|math|sympy)\.(?=[a-z])", ""),
        (r"^\*\*([^*]+)\*\*$", r"\1"),
        (r"\*\* ?(-?[\d.]+)", r"^{\1}"),
        (r"\*\*", "^"),
        (r"(?<![\^{])\*", r"\\cdot "),
        (rf"(?<![a-zA-Z\\])({_FUNCTIONS})(?= ?[({{])", r"\\\1"),
        (r"(?<![a-zA-Z\\])pi(?![a-zA-Z])", r"\\pi "),
        (r"(?<![a-zA-Z\\])(?:inf|[iI]nfinity)(?![a-zA-Z])", r"\\infty "),
        (r"(?<=\d)\.(?![\d.]|\\overline|\\bar)", ""),
        (r"(?<![\d.])\.(?=\d)", "0."),
        (r"(?<=\d)[eE]([-+]?\d+)(?![\d.])", r"\\times 10^{\1}"),
        (r"(?<=\d) ?[xX] ?(?=10 ?\^)", r"\\times "),
        # One-token arguments
        (r"\^ ?(-?\d+(?:\.\d+)?)", r"^{\1}"),
        (r"_ ?(\d+|[a-zA-Z])", r"_{\1}"),
        (r"(\\sqrt(?:\[\d+\])?) ?(\d+(?:\.\d+)?|[a-zA-Z])", r"\1{\2}"),
        (rf"\\frac ?{_ARGUMENT} ?{_ARGUMENT}", lambda m: rf"\frac{_braced(m[1])}{_braced(m[2])}"),
    ]
]
_BRACKETED_ARGUMENT = re.compile(r"(\^|\\sqrt(?:\[\d+\])?) ?\(|[()]")


def _brace_arguments(text: str) -> str:
    """sqrt(...) and ^(...) take braces."""
    closers: list[str] = []

    def replace(mark: re.Match[str]) -> str:
        if mark[0] == ")":
            return closers.pop() if closers else ")"
        closers.append("}" if mark[1] else ")")
        return mark[1] + "{" if mark[1] else "("

    return _BRACKETED_ARGUMENT.sub(replace, text)


def normalise(text: str) -> str:
    text = _SUPERSCRIPTS.sub(lambda m: f"^{{{_plain(m[0])}}}", text.replace("\\$", "").replace("º", "°"))
    text = _SUBSCRIPTS.sub(lambda m: f"_{{{_plain(m[0])}}}", text)
    text = _VULGAR.sub(lambda m: "\\frac{{{}}}{{{}}}".format(*_plain(m[0]).split("⁄")), text)
    text = _plain(text).translate(_SIGNS).strip()
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    return " ".join(_brace_arguments(text).split()).rstrip(" .,;")


def squeeze(text: str) -> str:
    """Without the spaces that mean nothing: all but those between digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)
