package checksum

import "encoding/binary"

// IsCRC reports whether Combine takes a.
func (a Algorithm) IsCRC() bool { return algorithms[a].polynomial != 0 }

// Combine returns the CRC of two runs of bytes, one after the other, from the
// CRC of each and the size of the second. A nil first stands for no bytes.
func (a Algorithm) Combine(first, second []byte, secondSize int64) []byte {
	// Appending a byte multiplies the first CRC by x⁸, modulo the polynomial.
	// Bits are reversed: the highest stands for x⁰.
	one := uint64(1) << (8*a.Size() - 1)
	multiply := func(p, q uint64) (product uint64) {
		for bit := one; bit != 0; bit >>= 1 {
			if p&bit != 0 {
				product ^= q
			}
			q = q>>1 ^ (q&1)*algorithms[a].polynomial
		}
		return product
	}
	crc := number(first)
	for power := one >> 8; secondSize > 0; secondSize >>= 1 {
		if secondSize&1 != 0 {
			crc = multiply(crc, power)
		}
		power = multiply(power, power)
	}
	return binary.BigEndian.AppendUint64(nil, crc^number(second))[8-a.Size():]
}

func number(bigEndian []byte) (n uint64) {
	for _, b := range bigEndian {
		n = n<<8 | uint64(b)
	}
	return n
}
