"""The page's style sheet, for screens, phones and print."""

STYLE_SHEET = """
html { color: #222; background: #fff; -webkit-text-size-adjust: 100%; }
body { font: 16px/1.45 system-ui, sans-serif; max-width: 54rem; margin: 0 auto; padding: 1.5rem; }
h1, h3, p, li, pre { overflow-wrap: anywhere; }
h1 { font-size: 1.6em; line-height: 1.2; margin: 0 0 .4em; }
h2 { font-size: 1.25em; margin: 1.5em 0 .6em; border-bottom: 1px solid #ccc; }
h3 { font-size: 1em; margin: 0 0 .4em; }
h2, h3 { break-after: avoid; }
p { margin: .35em 0; }
section { margin-bottom: 1.6em; }
header p, .note { color: #555; font-size: .9em; }
.lead { font-size: 1.1em; }
.warning { background: #fff6e0; border-left: 4px solid #b36b00; padding: .5em .8em; }
.segments { display: grid; gap: .8em; margin: 1em 0;
  grid-template-columns: repeat(auto-fill, minmax(min(24em, 100%), 1fr)); }
.segment { border: 1px solid #ddd; border-top-width: 5px; padding: .6em .8em; }
.segment h3, .segment p { margin: 0; }
.segment ul { font-size: .9em; margin: .4em 0 0; padding-left: 1.1em; }
.segment, .warning, figure, tr { break-inside: avoid; }
figure { margin: 0; }
img { display: block; width: 100%; }
pre { white-space: pre-wrap; background: #f5f5f5; padding: .5em; font-size: .8em; }
.table { overflow-x: auto; margin-bottom: .6em; }
table { border-collapse: collapse; font-size: .9em; font-variant-numeric: tabular-nums; }
th, td { padding: .15em .6em; text-align: right; font-weight: inherit; white-space: nowrap; }
thead { color: #555; border-bottom: 1px solid #888; vertical-align: bottom; }
tbody tr { border-bottom: 1px solid #eee; }
td::after { content: attr(data-pad); visibility: hidden; }
.text { text-align: left; }
.indented { padding-left: 1.6em; }
.group { text-align: center; border-bottom: 1px solid #ccc; border-left: .5em solid #fff; }
.bold { font-weight: 600; }
@media screen and (max-width: 40em) {
  body { padding: .8rem; }
  h1 { font-size: 1.3em; }
  th, td { padding: .15em .4em; }
  table { font-size: .8em; }
  th { white-space: normal; }
}
@page { margin: 15mm; }
@media print {
  body { font-size: 9.5pt; max-width: none; padding: 0; }
  img { max-height: 225mm; object-fit: contain; }
  section { break-inside: avoid; }
  .table { overflow: visible; }
  th { white-space: normal; }
}
"""
