"use strict";
const DATA = JSON.parse(document.getElementById("data").textContent);
const PALETTE = ["#3b76f0", "#e8710a", "#12a071", "#c94bb4", "#7d63e0", "#b89500", "#1ba3c4", "#e0484d"];

// Past the palette's end, its colours come again in a lighter shade.
function runColour(run) {
  const colour = PALETTE[run % PALETTE.length];
  const lighter = (hex) => Math.round((parseInt(hex, 16) + 230) / 2).toString(16);
  return run < PALETTE.length ? colour : colour.replace(/\w\w/g, lighter);
}

// The only way in which the scripts make content. Strings become text nodes, never markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

function figure(value, signed = false) {
  if (value === null) return "none";
  const size = Math.abs(value);
  const digits = size >= 100 && size < 1e7 ? count(Math.round(size)) : size && size < 1e-4 ? size.toExponential(1) : size ? size.toPrecision(3) : "0";
  return (value < 0 ? "−" : signed && value > 0 ? "+" : "") + digits;
}

function count(number, noun = "") {
  return number.toLocaleString("en") + (noun && ` ${noun}${number === 1 ? "" : "s"}`);
}

function messages(pairs, className = "") {
  const said = ([role, text]) => element("div", "text", role && element("span", "role", role), text || element("small", "", "(empty)"));
  return element("div", `messages ${className}`, ...pairs.map(said));
}

// Fills a section's list with the first few items, and adds more at the press of its button.
function showList(section, items, draw, few) {
  const list = section.querySelector(".list"), more = section.querySelector(".more");
  const add = (number) => {
    list.append(...items.slice(list.children.length, list.children.length + number).map(draw));
    more.hidden = list.children.length === items.length;
    more.textContent = `Show more (${items.length - list.children.length} left)`;
  };
  list.replaceChildren();
  more.onclick = () => add(4 * few);
  add(few);
}

// A section that shows one run at a time. `show` is given that run's entry, unless it says why it is absent.
function perRun(id, entries, show) {
  const section = document.getElementById(id);
  if (!section) return;
  const choice = section.querySelector("[name=run]");
  const update = (event) => {
    const entry = entries[choice.selectedIndex];
    section.classList.toggle("empty", Boolean(entry.absent));
    section.querySelector(".lead").textContent = entry.absent ?? "";
    if (entry.absent) showList(section, [], element, 0);
    else show(section, entry, !event || event.target === choice);
  };
  choice.selectedIndex = Math.max(entries.findIndex((entry) => !entry.absent), 0);
  section.addEventListener("input", update);
  update();
}

for (const part of document.querySelectorAll("[data-run]")) part.style.setProperty("--run", runColour(Number(part.dataset.run)));
