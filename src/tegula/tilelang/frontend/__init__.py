"""How a TileLang function becomes IR: its syntax tree is rewritten, then run on symbolic values.

`rewrite` turns Python's control flow and assignments into calls of the hooks in `syntax`. Those, and the functions of
`tegula.tilelang.language`, add statements to the current `trace`.
"""
