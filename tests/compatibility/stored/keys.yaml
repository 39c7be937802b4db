# Keys files in each form that 02ce806 and 121b8e2 accepted. `keys` is what the code of both
# admitted. `now` is there only for a deliberate break, whose step is in CHANGELOG.md; null says
# that the file stops the start.
as the guides wrote it: {file: "3q2-7w_Zx9\n", keys: [3q2-7w_Zx9]}
no last line end: {file: "a\nb", keys: [a, b]}
comments and empty lines: {file: "# a\n\n \t# b\n#c\nd\n \n", keys: [d]}
from Windows: {file: "\ufeffa\r\n# b\r\nc\r\n", keys: [a, c]}
a BOM before a comment: {file: "\ufeff# a\nb\n", keys: [b]}
other line ends: {file: "a\rb\fc\u2028d", keys: [a, b, c, d]}
padded: {file: "  a \t\n\u00a0b\u00a0\n", keys: [a, b]}
twice: {file: "a\na\n", keys: [a]}
any characters: {file: "a b\nc#d\n\"e\"\né🔑\nf+/==\ng.h.i\nj:k\n", keys: [a b, "c#d", '"e"', é🔑, f+/==, g.h.i, "j:k"]}
only like a hash: {file: "sha256\nsha256-a\nexpires=b\nc:sha256:d\n", keys: [sha256, sha256-a, expires=b, "c:sha256:d"]}
bare hex digits:
  file: "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb\n"
  keys: [ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb]

"a # after white space": {file: "a # b\nc\t#d\n", keys: ["a # b", "c\t#d"], now: [a, c]}
joined files: {file: "a\n\ufeffb\n\ufeff#c\n", keys: [a, "\ufeffb", "\ufeff#c"], now: [a, b]}
a hash:
  file: "sha256:ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb\n"
  keys: ["sha256:ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb"]
  now: [a]
the start of a hash: {file: "SHA256:a\n", keys: ["SHA256:a"], now: null}
an expiry: {file: "a expires=b\n", keys: [a expires=b], now: null}
a NUL: {file: "a\0b\n", keys: ["a\0b"], now: null}
