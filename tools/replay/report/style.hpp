// The report's style sheet.
#pragma once

namespace cupool::replay {

inline constexpr const char* report_style = R"css(
:root { color-scheme: light dark; --page: #fff; --ink: #1b2430; --soft: #5a6675; --rule: #dde2e8; --panel: #f4f6f9;
  --live: #2f6fbd; --cached: #f2c06b; --waiting: #a884cc; --spare: #dfe4ea; --alarm: #c0322b }
@media (prefers-color-scheme: dark) {
  :root { --page: #14181e; --ink: #e6eaf0; --soft: #9aa6b5; --rule: #2e3641; --panel: #1d232c;
    --live: #3676c4; --cached: #c9994a; --spare: #343d49; --alarm: #ff7b72 } }
body { max-width: 1080px; margin: 0 auto; padding: 28px 20px 48px; background: var(--page); color: var(--ink);
  font: 15px/1.45 Inter, system-ui, sans-serif; font-variant: tabular-nums no-contextual }
h1 { margin: 0 0 4px; font-size: 24px; overflow-wrap: anywhere }
h2 { margin: 30px 0 4px; font-size: 17px }
p { margin: 2px 0 8px; color: var(--soft); overflow-wrap: anywhere }
.note, .problem { margin: 10px 0; padding: 7px 12px; border-left: 3px solid var(--soft); background: var(--panel);
  color: var(--ink) }
.problem { border-color: var(--alarm) }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); gap: 12px; margin-top: 16px }
.figures div { padding: 10px 14px; border: 1px solid var(--rule); border-radius: 6px; color: var(--soft) }
.figures b { display: block; font-size: 22px; color: var(--ink) }
.legend { display: inline-flex; flex-wrap: wrap; gap: 2px 18px; margin: 4px 24px 8px 0; font-size: 13px }
.legend i { display: inline-block; width: 11px; height: 11px; margin-right: 6px; vertical-align: -1px }
.legend .reserved { height: 9px; border-top: 2px solid var(--ink); background: var(--spare) }
.legend .edge { width: 2px } .legend .failure { border-radius: 50% }
label { margin-right: 12px; font-size: 13px } input { vertical-align: -2px }
#time:checked ~ .by-event, #event:checked ~ .by-time { display: none }
.scroll + p { margin-top: 12px }
.scroll { overflow-x: auto } svg { display: block; width: 100%; min-width: 720px; font-size: 12px }
.live { fill: var(--live); background: var(--live) } .cached { fill: var(--cached); background: var(--cached) }
.waiting { fill: var(--waiting); background: var(--waiting) } .spare { fill: var(--spare) }
.failure, .alarm { fill: var(--alarm); background: var(--alarm) }
.edge { fill: var(--ink); background: var(--ink); pointer-events: none }
path.live { stroke: var(--live); stroke-width: .5 }
path.reserved { fill: none; stroke: var(--ink); stroke-width: 1.5 }
.grid { stroke: var(--rule) } .axis { fill: var(--soft) } .peak { fill: var(--ink) }
.peak, .alarm, .rank { font-weight: 600 }
.moment { stroke: var(--ink); stroke-dasharray: 3 3 } .limit { stroke: var(--alarm); stroke-dasharray: 6 4 }
.strip { fill: var(--ink); opacity: 0 } .strip:hover { opacity: .2 }
.block { stroke: var(--page); stroke-width: .5 } .map rect:hover { opacity: .7 }
.rank { fill: #fff; text-anchor: middle; pointer-events: none }
table { width: 100%; border-collapse: collapse; font-size: 14px; white-space: nowrap }
th, td { max-width: 260px; padding: 5px 10px; border-bottom: 1px solid var(--rule); overflow: hidden;
  text-align: right; text-overflow: ellipsis }
th { color: var(--soft); font-weight: 500 } th:first-child, td:first-child { padding-left: 0; text-align: left }
.scope { min-width: 160px; max-width: 420px; text-align: left; white-space: pre-wrap; overflow-wrap: anywhere }
)css";

}  // namespace cupool::replay
