/** What the test makes the model say. */

export const SHOWCASE = `## Three birds

A **dipper** walks *under* water, as [this guide](http://127.0.0.1/birds) tells.

1. Find a stream
   - cold
   - fast
2. Wait

| Bird | Grams |
|---|--:|
| Dipper | 64 |
| Wren | 9 |
| Heron | 1,500 |

> Bobbing is how it got its name.

\`\`\`rust
fn main() { println!("a line of code that is far longer than the screen of any phone is wide, and so has to scroll"); }
\`\`\`

${"Long".repeat(40)}`;

export const HOSTILE = `<img src=x onerror=alert(1)> <script>alert(1)</script> <b style="color: red">bold</b>

[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](\u0001javascript:alert(1)) [d](data:text/html,x) [e](/metrics)

![picture](http://127.0.0.1/picture.png)

\`\`\`"><svg onload=alert(1)>
</code></pre><iframe>
\`\`\``;

/** @type {[string, string][]} */
export const MARKDOWN = [
  ["one\r\ntwo\r\n\r\nthree", "<p>one\ntwo</p><p>three</p>"],
  ["# C# #\n---\n#tag", "<h2>C#</h2><hr><p>#tag</p>"],
  [
    "***a*** **b *c*** ~~d~~ _e_",
    "<p><em><strong>a</strong></em> <strong>b <em>c</em></strong> <del>d</del> <em>e</em></p>",
  ],
  ["2 * 3 * 4, 2*3*4, snake_case_name, ~5, \\*a\\*", "<p>2 * 3 * 4, 2*3*4, snake_case_name, ~5, *a*</p>"],
  ["**unfinished", "<p>**unfinished</p>"],
  ["**`a*b`** `` ` ``", "<p><strong><code>a*b</code></strong> <code>`</code></p>"],
  ["(http://127.0.0.1/a_(b)).", '<p>(<a href="http://127.0.0.1/a_(b)">http://127.0.0.1/a_(b)</a>).</p>'],
  ["[*a*](mailto:b)", '<p><a href="mailto:b"><em>a</em></a></p>'],
  ["```c\n  *a*\n\n# b", "<pre><code>  *a*\n\n# b</code></pre>"],
  ["````\n```\n````\na", "<pre><code>```</code></pre><p>a</p>"],
  [
    "a\n3. b\n\n   ```\n   c\n   ```\n4. d",
    '<p>a</p><ol start="3"><li><p>b</p><pre><code>c</code></pre></li><li><p>d</p></li></ol>',
  ],
  [
    "- a\n    - b\n-\n1. c",
    '<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li></li></ul><ol start="1"><li><p>c</p></li></ol>',
  ],
  ["> a\n> > b", "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>"],
  [
    "a|b\n:-:|-\n|c\\|d|e|",
    '<table><thead><tr><th class="center">a</th><th>b</th></tr></thead><tbody><tr><td class="center">c|d</td><td>e</td></tr></tbody></table>',
  ],
];
