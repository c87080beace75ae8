// Builds elements and words. A string only ever becomes a text node, never markup.

/** `settings` has attributes, `on` for listeners, `style`, and `tip`, which gives a tooltip's lines. */
function fill(element, { on = {}, style = {}, tip, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  for (const [name, listener] of Object.entries(on)) element.addEventListener(name, listener);
  element.tip = tip;
  for (const child of children.flat(2)) if (child) element.append(child);
  return element;
}

function html(tag, settings = {}, ...children) {
  return fill(document.createElement(tag), settings, children);
}

function svg(tag, settings = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), settings, children);
}

function chooser(label, names, chosen, change) {
  const options = names.map((name) => html("option", {}, name));
  const select = html("select", { "aria-label": label }, options);
  select.selectedIndex = names.indexOf(chosen);
  select.addEventListener("change", () => change(names[select.selectedIndex]));
  return select;
}

function button(label, click, settings = {}) {
  return html("button", { ...settings, on: { click } }, label);
}

function swatch(colour) {
  return html("span", { class: "swatch", style: { background: colour } });
}

/** Each column is a title and a class. */
function table(columns, rows) {
  const head = html("tr", {}, columns.map(([title, kind]) => html("th", { class: kind }, title)));
  return html("table", {}, html("thead", {}, head), html("tbody", {}, rows));
}

function tableRow(columns, cells, settings) {
  return html("tr", settings, cells.map((cell, n) => html("td", { class: columns[n][1] }, cell)));
}

function followWithTooltip(event) {
  const tooltip = document.getElementById("tooltip");
  let element = event.target;
  while (element && !element.tip) element = element.parentNode;
  tooltip.hidden = !element;
  if (!element) return;
  tooltip.textContent = element.tip().filter(Boolean).join("\n");
  tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 4)}px`;
  tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight - 4)}px`;
}

function scaled(value, unit, prefixes = ["", "k", "M", "G", "T", "P"]) {
  const power = Math.max(0, Math.min(Math.floor(Math.log10(value) / 3), prefixes.length - 1));
  return `${Number((value / 1000 ** power).toPrecision(3))} ${prefixes[power]}${unit}`;
}

const duration = (seconds) => scaled(seconds * 1e6, "s", ["µ", "m", ""]);
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const counted = (count, one, many = `${one}s`) => `${count} ${count === 1 ? one : many}`;
const total = (items, of) => items.reduce((sum, item) => sum + (of(item) ?? 0), 0);
const largest = (items, of) => items.reduce((most, item) => Math.max(most, of(item)), 0);
const unique = (items) => [...new Set(items)];
const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
