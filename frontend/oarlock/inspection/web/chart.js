// Axes for the arena's and the roofline's plots.

const CHART_MARGIN = { left: 92, right: 20, top: 16, bottom: 42 };

/** `at` gives a value's share of the way along the axis. */
function linearAxis(most, label) {
  const power = 10 ** Math.floor(Math.log10(most / 8));
  const step = Math.max([1, 2, 5, 10].map((n) => n * power).find((n) => most / n <= 8), 1);
  const ticks = Array.from({ length: Math.floor(most / step) + 1 }, (_, n) => n * step);
  return { at: (value) => value / most, ticks, label };
}

function logarithmicAxis(values, label) {
  const powers = values.map(Math.log10);
  const [low, high] = [Math.min(...powers) - 0.3, Math.max(...powers) + 0.3];
  const count = Math.floor(high) - Math.ceil(low) + 1;
  const decades = Array.from({ length: count + 1 }, (_, n) => 10 ** (Math.floor(low) + n));
  const steps = high - low < 3 ? [1, 2, 5] : [1];
  const at = (value) => (Math.log10(value) - low) / (high - low);
  const ticks = decades.flatMap((decade) => steps.map((step) => step * decade));
  return { at, ticks: ticks.filter((tick) => at(tick) >= 0 && at(tick) <= 1), label,
    least: 10 ** low, most: 10 ** high };
}

/** Fills `frame`. `draw` gets the functions from values to pixels, and returns the marks. */
function drawChart(frame, across, up, title, draw) {
  const { clientWidth: width, clientHeight: height } = frame;
  const { left, top } = CHART_MARGIN;
  const [right, bottom] = [width - CHART_MARGIN.right, height - CHART_MARGIN.bottom];
  const x = (value) => left + across.at(value) * (right - left);
  const y = (value) => bottom - up.at(value) * (bottom - top);
  const text = (settings, words) => svg("text", { class: "small", ...settings }, words);
  const columns = across.ticks.map((tick) => [
    svg("path", { class: "grid", d: `M${x(tick)} ${top}V${bottom}` }),
    text({ x: x(tick), y: bottom + 15, "text-anchor": "middle" }, across.label(tick)),
  ]);
  const rows = up.ticks.map((tick) => [
    svg("path", { class: "grid", d: `M${left} ${y(tick)}H${right}` }),
    text({ x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, up.label(tick)),
  ]);
  const caption = text({ x: (left + right) / 2, y: height - 8, "text-anchor": "middle" }, title);
  frame.replaceChildren(svg("svg", { width, height }, columns, rows, caption, draw(x, y)));
}
