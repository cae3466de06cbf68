package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
	"golang.org/x/term"
)

// Results go to stdout; progress, logs and failures to stderr.
var (
	stdout = &console{file: os.Stdout}
	stderr = &console{file: os.Stderr}
)

// A console is an output on which a progress bar may be drawn.
type console struct {
	file *os.File

	mu       sync.Mutex
	aboveBar io.Writer // nil while there is no bar
}

func (c *console) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.aboveBar != nil {
		return c.aboveBar.Write(p)
	}
	return c.file.Write(p)
}

func (c *console) divert(aboveBar io.Writer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.aboveBar = aboveBar
}

// undivert holds back other lines while finish draws the bar for the last time,
// after which it would lose them.
func (c *console) undivert(finish func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	finish()
	c.aboveBar = nil
}

// isScreen reports whether this is a terminal that can hold a bar.
func (c *console) isScreen() bool {
	width, height, err := term.GetSize(int(c.file.Fd()))
	return err == nil && width > 0 && height > 1 && os.Getenv("TERM") != "dumb"
}

// print writes exactly one line, whatever the names in it hold.
func (c *console) print(format string, args ...any) error {
	_, err := io.WriteString(c, printable(fmt.Sprintf(format, args...))+"\n")
	return err
}

// line is print for remarks, whose loss is no reason to fail.
func (c *console) line(format string, args ...any) { _ = c.print(format, args...) }

func (c *console) json(result any) error { return json.NewEncoder(inertJSON{c}).Encode(result) }

// inertJSON escapes the controls past ASCII, which JSON encoders let through. Each
// write must be whole lines.
type inertJSON struct{ io.Writer }

func (w inertJSON) Write(lines []byte) (int, error) {
	var out []byte
	for _, r := range string(lines) {
		if strconv.IsGraphic(r) || r == '\n' {
			out = utf8.AppendRune(out, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
	}
	if _, err := w.Writer.Write(out); err != nil {
		return 0, err
	}
	return len(lines), nil
}

// printable escapes whatever a terminal might act on.
func printable(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if r != utf8.RuneError && strconv.IsGraphic(r) {
			out.WriteRune(r)
		} else {
			quoted := strconv.Quote(text[:size])
			out.WriteString(quoted[1 : len(quoted)-1])
		}
		text = text[size:]
	}
	return out.String()
}

// shellWord quotes text for pasting. An IPv6 address in brackets would be a glob.
func shellWord(text string) string {
	if regexp.MustCompile(`^[\w.:/-]+$`).MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}

func formatSize(bytes int64) string {
	return strings.Replace(humanize.IBytes(uint64(bytes)), ".0 ", " ", 1)
}

func formatRate(bytesPerSecond float64) string {
	return humanize.BytesN(uint64(bytesPerSecond), 3) + "/s"
}

func formatFiles(count int64) string {
	if count == 1 {
		return "1 file"
	}
	return humanize.Comma(count) + " files"
}

func formatEncrypted(encrypted bool) string {
	if encrypted {
		return "encrypted"
	}
	return "not encrypted"
}
