// Numbers, times and values as a reader wants them.

const formatter = (options) => new Intl.NumberFormat("en", options).format;
const time = (options) => (seconds) => new Date(seconds * 1000).toLocaleString([], options);

export const whole = formatter({ maximumFractionDigits: 0 });
export const short = formatter({ notation: "compact", maximumSignificantDigits: 3 });
const cents = formatter({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
export const money = (cost) => (cost < 1 ? short(cost) : cents(cost));
export const moment = time({ dateStyle: "medium", timeStyle: "short" });
export const clock = time({ timeStyle: "medium" });

/** Rounds down, so that only all is 100%. */
export function percent(share) {
  return share > 0 && share < 0.01 ? "<1%" : `${Math.floor(share * 100 + 1e-9)}%`;
}

export function counted(number, noun) {
  return `${whole(number)} ${number === 1 ? noun : `${noun}s`}`;
}

export function duration(seconds) {
  const all = Math.round(seconds);
  const [minutes, hours] = [Math.floor(all / 60), Math.floor(all / 3600)];
  if (hours >= 48) return `${Math.floor(hours / 24)} days`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes >= 10 ? `${minutes} min` : minutes ? `${minutes} min ${all % 60} s` : `${all} s`;
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return `${short(bytes / 1000 ** power)} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
}

export function asText(value, indent = 0) {
  return typeof value === "string" ? value : JSON.stringify(value ?? null, null, indent);
}

export const cut = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);
