package setting

import (
	"strconv"

	"github.com/headrace/headrace"
)

// Listen reads an address to listen on, which may be a bare port.
func Listen(text string) (string, error) {
	if _, err := strconv.Atoi(text); err == nil {
		text = ":" + text
	}
	return headrace.ParseAddress(text)
}

// Switch reads true or false, as an option's variable spells them.
func Switch(text string) (bool, error) { return parseSwitch(text) }
