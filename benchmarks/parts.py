"""The command line of a benchmark whose parts can be run alone."""


def parse_with_parts(parser, names):
    """The options. Their `parts` are some of `names`, or empty for the default."""
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(names))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"no part is named {unknown.pop()!r}")
    return options
