package setting

import (
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/topology"
)

// List reads items with commas between them.
func List(text string) []string {
	items := strings.Split(text, ",")
	for i := range items {
		items[i] = strings.TrimSpace(items[i])
	}
	return slices.DeleteFunc(items, func(item string) bool { return item == "" })
}

// ErrNotASwitch means that a value is neither true nor false.
var ErrNotASwitch = errors.New("use true or false")

// Switch reads true or false, as an option's variable spells them.
func Switch(text string) (bool, error) {
	on, err := strconv.ParseBool(text)
	if err != nil {
		return false, ErrNotASwitch
	}
	return on, nil
}

// Duration takes a bare number as seconds.
func Duration(text string) (time.Duration, error) {
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "s"
	}
	duration, err := time.ParseDuration(strings.ToLower(strings.ReplaceAll(text, " ", "")))
	if err != nil || duration < 0 {
		return 0, errors.New("use a time such as 500ms, 30s or 5m")
	}
	return duration, nil
}

// Timeout is a Duration above 0.
func Timeout(text string) (time.Duration, error) {
	timeout, err := Duration(text)
	if err == nil && timeout == 0 {
		err = errors.New("every operation has a deadline, so use a time above 0")
	}
	return timeout, err
}

// digitsAndBase knows 0x, but does not take a leading 0 for octal as strconv would.
func digitsAndBase(text string) (string, int) {
	if digits, ok := strings.CutPrefix(strings.ToLower(text), "0x"); ok {
		return digits, 16
	}
	return text, 10
}

func parseInteger(text string) (int, error) {
	digits, base := digitsAndBase(text)
	number, err := strconv.ParseInt(digits, base, 0)
	if err != nil {
		return 0, errors.New("use a whole number, such as 96 or 0x60")
	}
	return int(number), nil
}

func parseDCKey(text string) (uint64, error) {
	digits, base := digitsAndBase(text)
	key, err := strconv.ParseUint(digits, base, 64)
	if err != nil {
		return 0, errors.New("use a number of up to 64 bits, such as 0xffeeddcc")
	}
	return key, nil
}

func parsePlace(text string) (string, error) {
	_, err := topology.Host{FS: os.DirFS("/sys")}.Find(text)
	return text, err
}

// Listen reads an address to listen on, which may be a bare port.
func Listen(text string) (string, error) {
	if _, err := strconv.Atoi(text); err == nil {
		text = ":" + text
	}
	return headrace.ParseAddress(text)
}
