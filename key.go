package headrace

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	minKeyLength = 32
	maxKeyBytes  = 4096
)

// NewKey returns a fresh random cluster key.
func NewKey() string { return strings.ToLower(rand.Text() + rand.Text()) }

// KeyPath returns the file that holds the user's key: $HEADRACE_KEY_FILE, or
// else headrace/key in the user's configuration directory.
func KeyPath() (string, error) {
	if path := os.Getenv("HEADRACE_KEY_FILE"); path != "" {
		return path, nil
	}
	dir, err := os.UserConfigDir()
	if err != nil {
		return "", fmt.Errorf("no place for the cluster key (%w); set HEADRACE_KEY or HEADRACE_KEY_FILE", err)
	}
	return filepath.Join(dir, "headrace", "key"), nil
}

// LoadKey returns $HEADRACE_KEY, or else what the file at KeyPath holds. It
// makes the default file on first use, but never one that $HEADRACE_KEY_FILE
// names, where a missing file is more likely a mistake.
func LoadKey() (string, error) {
	if text := os.Getenv("HEADRACE_KEY"); text != "" {
		key, err := cleanKey(text)
		if err != nil {
			return "", fmt.Errorf("HEADRACE_KEY: %w", err)
		}
		return key, nil
	}
	path, err := KeyPath()
	if err != nil {
		return "", err
	}
	key, err := readKey(path)
	if errors.Is(err, fs.ErrNotExist) && os.Getenv("HEADRACE_KEY_FILE") == "" {
		// A link cannot replace a file, so of racing first uses one wins.
		if err := writeKey(path, NewKey(), os.Link); err != nil && !errors.Is(err, fs.ErrExist) {
			return "", fmt.Errorf("make a cluster key: %w; set HEADRACE_KEY or HEADRACE_KEY_FILE instead", err)
		}
		return readKey(path)
	}
	return key, err
}

// StoreKey replaces the file at KeyPath, with mode 0600.
func StoreKey(key string) error {
	key, err := cleanKey(key)
	if err != nil {
		return err
	}
	path, err := KeyPath()
	if err != nil {
		return err
	}
	if err := writeKey(path, key, os.Rename); err != nil {
		return fmt.Errorf("store the cluster key: %w", err)
	}
	return nil
}

func readKey(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", fmt.Errorf("read the cluster key: %w", err)
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxKeyBytes+1))
	if err != nil {
		return "", fmt.Errorf("read the cluster key: %w", err)
	}
	key, err := cleanKey(string(text))
	if err != nil {
		return "", fmt.Errorf("%s: %w", printable(path), err)
	}
	return key, nil
}

func writeKey(path, key string, publish func(from, to string) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(filepath.Dir(path), ".key-*")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }()
	_, err = file.WriteString(key + "\n")
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	return publish(file.Name(), path)
}

// cleanKey drops what editors and shells put around a key. Its errors never
// quote the key.
func cleanKey(text string) (string, error) {
	key := strings.TrimSpace(strings.TrimPrefix(text, "\uFEFF"))
	switch length := utf8.RuneCountInString(key); {
	case len(text) > maxKeyBytes:
		return "", fmt.Errorf("the cluster key is longer than %d bytes", maxKeyBytes)
	case !utf8.ValidString(key) || strings.ContainsFunc(key, func(r rune) bool { return !unicode.IsPrint(r) }):
		return "", errors.New("the cluster key must be one line of UTF-8 text")
	case length < minKeyLength:
		return "", fmt.Errorf("the cluster key has %d characters and needs %d or more random ones, such as `openssl rand -hex 32` prints", length, minKeyLength)
	}
	return key, nil
}
